"""Which tables are made, from which studies, and with how many replicates."""

from typing import NamedTuple

from benchmarks.harness import seeds
from benchmarks.reproduction import aselisewine, rashid
from benchmarks.reproduction.published import published
from benchmarks.reproduction.running import Replicate, Study


class Table(NamedTuple):
    """One table of a paper."""

    name: str  # the paper, then its number there
    title: str
    measures: list[str]
    replicates: dict[Study, dict[str, int]]  # of each method in each cell
    published_replicates: int

    @property
    def paper(self) -> str:
        return self.name.partition("-")[0]

    @property
    def methods(self) -> list[str]:
        """The paper's, then our default, then the comparators."""
        return list(next(iter(self.replicates.values())))

    def planned(self, quick: bool) -> list[Replicate]:
        """A quick run has the first cell only: two replicates of a cheap method, else one."""
        cells = published(self.name).index[: 1 if quick else None].to_frame()
        return [
            Replicate(study, method, cell, seed)
            for cell in cells.itertuples(index=False, name=None)
            for study, methods in self.replicates.items()
            for method, count in methods.items()
            for seed in seeds(1 + (count > 50) if quick else count)
            if not (quick and method == "nn")  # it would take as long as all the others
        ]


_KNOWN = {
    rashid.known_variables: {
        "mcecm": 50,
        "glmm": 100,
        "pooled": 100,
        "per_study": 100,
        "truth": 100,
    }
}
_UNKNOWN = {
    rashid.unknown_variables: {
        "mcecm": 12,
        "glmm": 100,
        "pooled": 100,
        "per_study": 20,
        "truth": 100,
    }
}
# Only MCECM draws random numbers here.
_HELD_OUT = {
    rashid.held_out_study: {
        "mcecm": 2,
        "glmm": 1,
        "glmm_ridge": 1,
        "pooled": 1,
        "per_study": 1,
        "meta_lasso": 1,
    }
}
_REGRESSIONS = {aselisewine.accuracy: {"cart": 30, "tree": 100, "spline": 50, "logit": 100}}
_LEARNERS = {aselisewine.accuracy: {"cart": 30, "tree": 100, "nn": 10, "forest": 20}}
_TIMES = {aselisewine.simulation_time: dict.fromkeys(["cart", "tree", "spline", "logit"], 3)}
_LEARNER_TIMES = {aselisewine.simulation_time: {"cart": 3, "tree": 3, "nn": 2, "forest": 2}}
_MARROW = {aselisewine.marrow: {"cart": 10, "tree": 20, "spline": 10, "logit": 20}}
_MARROW_LEARNERS = {
    aselisewine.marrow: {"cart": 10, "tree": 20, "nn": 5, "forest": 10},
    aselisewine.marrow_time: dict.fromkeys(["cart", "tree", "nn", "forest"], 3),
}

_ESTIMATION = ["beta1", "beta2", "error", "mean_error", "brier"]
_SELECTION = ["beta1", "beta2", "true", "false", "error", "brier"]
_UNCURED, _SURVIVAL, _LATENCY = (
    [f"{name}_bias", f"{name}_mse"] for name in ("uncured", "survival", "latency")
)
_AUCS, _MARROW_AUCS = ["train_auc", "test_auc"], ["imputed_auc", "shuffled_auc", "held_out_auc"]

HELD_OUT = Table("rashid-basal", "Figure 5: held-out studies", ["error", "brier"], _HELD_OUT, 1)
TABLES = [
    Table("rashid-2", "Table 2: known variables, β = 1", _ESTIMATION, _KNOWN, 100),
    Table("rashid-3", "Table 3: known variables, β = 2", _ESTIMATION, _KNOWN, 100),
    Table("rashid-4", "Table 4: selection, β = 1", _SELECTION, _UNKNOWN, 100),
    Table("rashid-5", "Table 5: selection, β = 2", _SELECTION, _UNKNOWN, 100),
    HELD_OUT,
    Table("aselisewine-1", "Table 1: incidence", [*_UNCURED, "test_mse"], _REGRESSIONS, 500),
    Table("aselisewine-2", "Table 2: AUC", _AUCS, _REGRESSIONS, 500),
    Table("aselisewine-3", "Table 3: overall survival", _SURVIVAL, _REGRESSIONS, 500),
    Table("aselisewine-4", "Table 4: survival of the uncured", _LATENCY, _REGRESSIONS, 500),
    Table("aselisewine-5", "Table 5: time", ["seconds"], _TIMES, 1),
    Table("aselisewine-6", "Table 6: learners", _UNCURED + _SURVIVAL + _LATENCY, _LEARNERS, 200),
    Table(
        "aselisewine-7",
        "Table 7: learners' AUC and time",
        [*_AUCS, "seconds"],
        _LEARNERS | _LEARNER_TIMES,
        200,
    ),
    Table("aselisewine-8", "Table 8: bone marrow", _MARROW_AUCS, _MARROW, 1),
    Table(
        "aselisewine-marrow",
        "Section 5: bone marrow, learners",
        [*_MARROW_AUCS, "seconds"],
        _MARROW_LEARNERS,
        1,
    ),
]
