"""Terms whose meaning changed when the functions came to follow R.

The files in `first-edition/` were written by running this module under release 0.1.0. They stand
for those that users hold, and are never made again.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import curetree
import hetglmm

FOLDER = Path(__file__).with_name("first-edition")
TERMS = {
    "scales": "scale(x) + scale(w, True, False) + I(scale(ph.ecog, ddof=1)^2) + poly(µg, 2, TRUE)",
    "levels": "relevel(factor(k), ref=1) + relevel(arm, 0) + as.factor(site) + factor(flag, Sum)",
    "curves": "bs(x, 5, None, 2) + poly(w, 2) + "
    "bs(µg, knots=c(0.5), lower_bound=-1, upper_bound=2)",
    "numbers": "round(w, 1) + I(-(x > 0)) + I(c(2, 3, 5)[1] * µg - mean(x, 0)) + I(k == '1')",
    "gaps": "ifelse(flag, x, w) + I(x > 0 | w > 0.5) + ph.ecog.fillna(0) + Q('µg').fillna(0)",
}
NEW_ROWS = pd.DataFrame(
    {
        "x": [0.3, -0.8, 1.1, 0.2],
        "w": [0.35, 0.65, np.nan, 0.15],
        "ph.ecog": [1, np.nan, 2, 0],
        "µg": [0.2, 0.9, 0.5, np.nan],
        "k": [0, 1, 2, 1],
        "arm": ["Placebo", "drug", "drug", "Placebo"],
        "site": ["b", "C", "a", "b"],
        "flag": [True, False, True, False],
    }
)


def main():
    rng, n = np.random.default_rng(0), 200
    data = NEW_ROWS.apply(lambda values: rng.choice(values.dropna(), n))
    data = data.assign(x=rng.normal(size=n), w=rng.random(n), g=np.arange(n) % 8)
    data["µg"], data["y"] = rng.random(n), rng.normal(size=8)[data.g] + rng.normal(size=n)
    data["d"] = rng.random(n) < 0.6
    data["t"] = np.where(data.d, rng.exponential(size=n), 9.0)
    fits = {
        f"{name}.hetglmm": hetglmm.glmm(f"y ~ {terms} + (1 | g)", data).fit()
        for name, terms in TERMS.items()
    }
    formula = f"Surv(t, d) ~ {TERMS['levels']} + {TERMS['scales']} | weibull(scale(w))"
    fits["both.curetree"] = curetree.mixture_cure(formula, data).fit()
    for name, results in fits.items():
        results.save(FOLDER / name)
    predictions = {name: results.predict(NEW_ROWS).tolist() for name, results in fits.items()}
    (FOLDER / "predictions.json").write_text(json.dumps(predictions) + "\n")


if __name__ == "__main__":
    main()
