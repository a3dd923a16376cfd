"""A small simulated trial, and its likelihood from dense matrices."""

import numpy as np
import pandas as pd
from scipy.linalg import block_diag


def trial(n=48, visits=4, seed=0):
    """In shuffled rows, with missed visits. Centres and raters hold subjects, and cross."""
    rng = np.random.default_rng(seed)
    who, visit = np.divmod(np.arange(n * visits), visits)
    lags = np.abs(np.subtract.outer(*2 * [np.arange(visits)]))
    noise = rng.multivariate_normal(np.zeros(visits), 0.6**lags, n).ravel() * (1 + 0.2 * visit)
    table = pd.DataFrame({"id": [f"p{k:03}" for k in who], "visit": visit, "arm": who % 2})
    table = table.assign(centre=who // 2 % 6, rater=who % 5, x=rng.normal(size=len(who)))
    effects = [rng.normal(size=n)[key] for key in (who, who, table.centre, table.centre, who % 5)]
    random = effects[0] + effects[1] * table.x + effects[2] + effects[3] * table.x + effects[4]
    y = 0.5 * table.arm * visit + table.x + random + noise
    table = table.assign(y=y, w=rng.uniform(0.5, 2, len(y)), base=rng.normal(size=len(y)))
    return table.sample(frac=0.85, random_state=seed)


def residual_covariance(fit, table, weights=1.0):
    """Of all rows, from the public tables."""
    square, same = fit.cov_resid, np.equal.outer(*2 * [table.id.to_numpy()])
    rows = (
        list(zip(table.arm, table.visit, strict=True)) if square.index.nlevels > 1 else table.visit
    )
    scale = np.ones(len(table)) / np.sqrt(weights)
    return square.loc[rows, table.visit].to_numpy() * same * np.outer(scale, scale)


def random_design(fit, table):
    """Z for every level side by side, and the covariance of its effects."""
    columns, blocks = [np.zeros((len(table), 0))], [np.zeros((0, 0))]
    for factor, square in fit.cov_re.items():
        Z = table.assign(Intercept=1.0)[square.index].to_numpy()
        for level in fit.random_effects[factor].index:
            columns.append(Z * (table[factor] == level).to_numpy()[:, None])
            blocks.append(square)
    return np.hstack(columns), block_diag(*blocks)


def dense_loglik(V, X, y, reml):
    inverse = np.linalg.inv(V)
    information = X.T @ inverse @ X
    r = y - X @ np.linalg.solve(information, X.T @ inverse @ y)
    restriction = np.linalg.slogdet(information / (2 * np.pi))[1]
    return -0.5 * (np.linalg.slogdet(2 * np.pi * V)[1] + r @ inverse @ r + reml * restriction)
