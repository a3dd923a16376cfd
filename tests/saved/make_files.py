"""Write the example files of the current format: `python -m tests.saved.make_files`.

Run it once, when a format is introduced. The files stand for those that users hold, so they are
never made again: if one stops loading, the loader is at fault. A later run only adds new cases.
"""

import json
from pathlib import Path

from _modelkit.saving.archive import FORMAT
from tests.saved.cases import CASES, answers, fitted, package, with_groups

WITH_ROWS = (
    *("glmm_arrays", "glmm_crossed_reml", "penalized_pairs", "penalized_correlated"),
    *("penalized_vote", "cox_strata", "cox_vote"),
    *("probit_strata", "logit_aft", "tree_hard", "learner", "centres", "cluster"),
    *("tree_always", "life_table", "non_mixture"),
    *("ordinal", "ordinal_penalized", "zeros_dispersion", "autoregressive"),
)


def main():
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    folder.mkdir(exist_ok=True)
    for name in CASES:
        if (expected := folder / f"{name}.json").exists():
            continue
        results, suffix = fitted(name), package(name).__name__
        results.save(folder / f"{name}.{suffix}", **with_groups(name))
        # Without rows a baseline is rounded, so each file has answers of its own.
        found = answers(name, package(name).load(folder / f"{name}.{suffix}"))
        if name in WITH_ROWS:
            results.save(folder / f"{name}.rows.{suffix}", rows=True)
            found["with_rows"] = answers(name, results)
            found["fitted"] = results.predict().to_numpy().tolist()
        expected.write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
