"""Unpenalized mixed models: do the printed intervals cover, and the tests keep their level?

Intervals and tests are scored for the fits that say they converged. How many do is scored too.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special

import hetglmm
from benchmarks.calibration.study import Measure, Study, Trial, coverage, size

FAMILIES = {
    ("gaussian", "identity"): 0.19,
    ("binomial", "logit"): 0.25,
    ("binomial", "probit"): 0.08,
    ("binomial", "cloglog"): 0.08,
    ("poisson", "log"): 0.12,
    ("negativebinomial", "log"): 0.08,
    ("gamma", "log"): 0.07,
    ("gamma", "inverse"): 0.065,
    ("gaussian", "log"): 0.065,
}
CONTINUOUS = "gaussian", "gamma", "beta"
MEANS = {
    "identity": np.asarray,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(np.minimum(eta, 7.0))),
    "log": np.exp,
    "inverse": lambda eta: 1 / np.maximum(eta, 0.05),
}
# An inverse link has no mean below zero, so its effects are on a smaller scale, about η = 1.
INVERSE_UNIT = 0.05
# A larger design is drawn less often, in proportion to its rows, so each size takes equal time.
USUAL_ROWS = 1000
SLOWER = 5  # are fits with both a slope and a second factor
# So is one that expects fewer events than this, in proportion to them: most have no fit to score.
FEW = 20
# With fewer expected events, or rows, than this, an interval may be too wide and a fit may fail.
ENOUGH = 50
# The standard normal law on a grid.
NORMAL = np.linspace(-7, 7, 281)
MASSES = special.softmax(-0.5 * NORMAL**2)

REFUSED = Measure("Designs refused, where identified", high=0.01)
CONVERGED = Measure("Fits that converge, where identified", low=0.97)
CONVERGED_OF_ALL = Measure("Fits that converge, of all designs", low=0.0)
EVENT_RATE = Measure("Bias of the predicted event rate, over the observed one", -0.1, 0.1)
ABOVE = Measure("Predicted means above the truth, where identified", 0.35, 0.65)


class Design(NamedTuple):
    family: str
    link: str
    sizes: np.ndarray  # of the groups of `g`
    structure: str  # `h` lies within `g` if nested, and across it if crossed
    sd: float
    slope_sd: float | None  # of `x` between the groups of `g`, if the model has it
    correlation: float
    other_sd: float  # of `h`
    rate: float  # the share of rows that have an event, for binary responses and counts
    dispersion: float  # σ, alpha or phi

    @property
    def is_discrete(self) -> bool:
        return self.family not in CONTINUOUS

    @property
    def information(self) -> float:
        """The expected events, or rows."""
        return self.sizes.sum() * (self.rate if self.is_discrete else 1.0)

    @property
    def bars(self) -> list[str]:
        first = "(1 | g)" if self.slope_sd is None else "(x | g)"
        return [first] + ["(1 | h)"] * (self.structure != "one factor")

    def spread(self, x: np.ndarray) -> np.ndarray:
        """The standard deviation of all the random effects together."""
        slope = (self.slope_sd or 0.0) * x
        own = self.sd**2 + 2 * self.correlation * self.sd * slope + slope**2
        return np.sqrt(own + self.other_sd**2)


class Sample(NamedTuple):
    table: pd.DataFrame
    beta: pd.Series
    fixed: np.ndarray  # each row's linear predictor without its random effects
    eta: np.ndarray


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_design(rng: np.random.Generator, families: dict = FAMILIES) -> Design:
    family, link = list(families)[rng.choice(len(families), p=list(families.values()))]
    is_discrete = family not in CONTINUOUS
    rate = log_uniform(rng, 0.005, 0.5) if rng.random() < 0.6 else rng.uniform(0.1, 0.5)
    structure = str(rng.choice(["one factor", "nested", "crossed"], p=[0.5, 0.25, 0.25]))
    has_slope = rng.random() < 0.3
    usual = USUAL_ROWS / (SLOWER if has_slope and structure != "one factor" else 1)
    while True:
        n_groups, rows = round(log_uniform(rng, 3.5, 5000)), log_uniform(rng, 1.5, 200)
        n_rows, share = n_groups * rows, rate if is_discrete else 1.0
        if rng.random() < min(1, n_rows * share / FEW) * min(1, usual / n_rows):
            break
    unevenness = rng.choice([0.0, 0.8])
    sizes = np.rint(rows * rng.lognormal(-0.5 * unevenness**2, unevenness, n_groups))
    sizes = sizes.clip(2, 200).astype(int)
    # A nested factor or a slope needs groups with rows to spare.
    is_roomy = sizes.mean() >= 3
    structure = "one factor" if structure == "nested" and not is_roomy else structure
    unit = INVERSE_UNIT if link == "inverse" else 1.0

    def sd(most: float) -> float:
        return unit * rng.uniform(0, most) * (rng.random() > 0.15)

    return Design(
        family,
        link,
        sizes,
        structure,
        sd=sd(3.0),
        slope_sd=sd(1.0) if is_roomy and has_slope else None,
        correlation=rng.uniform(-0.7, 0.7),
        other_sd=0.0 if structure == "one factor" else sd(2.0),
        rate=rate,
        dispersion=rng.uniform(0.2, 1.0),
    )


def draw_sample(design: Design, rng: np.random.Generator) -> Sample:
    """`x` and `visit` vary within the groups, and `arm` between them. `visit` has no effect."""
    n_groups, g = len(design.sizes), np.repeat(np.arange(len(design.sizes)), design.sizes)
    place = np.arange(len(g)) - np.repeat(design.sizes.cumsum() - design.sizes, design.sizes)
    if design.structure == "nested":
        within = round(log_uniform(rng, 2, max(2, design.sizes.mean() / 2)))
        h = pd.factorize(g * 200 + place // within)[0]
    else:
        h = rng.integers(round(log_uniform(rng, 4, np.clip(len(g) / 3, 4, 300))), size=len(g))
    arms = 3 if n_groups >= 9 and rng.random() < 0.5 else 2
    table = pd.DataFrame({"g": g, "h": h, "x": rng.normal(size=len(g))}).assign(
        arm=np.array(list("abc"))[g % arms], visit=np.array(list("uvw"))[(g // arms + place) % 3]
    )
    unit = INVERSE_UNIT if design.link == "inverse" else 1.0
    beta = pd.Series(unit * rng.uniform(-1, 1, 2) * rng.integers(2, size=2), ["x", "arm[T.b]"])
    fixed = beta["x"] * table.x.to_numpy() + beta["arm[T.b]"] * (g % arms == 1)
    beta["Intercept"] = intercept(design, fixed, table.x.to_numpy(), rng)
    fixed += beta["Intercept"]
    first, second = rng.normal(size=(2, n_groups))
    second = design.correlation * first + math.sqrt(1 - design.correlation**2) * second
    eta = fixed + design.sd * first[g] + (design.slope_sd or 0.0) * second[g] * table.x.to_numpy()
    eta += design.other_sd * rng.normal(size=h.max() + 1)[h]
    return Sample(table.assign(y=responses(design, eta, rng)), beta, fixed, eta)


def intercept(design: Design, fixed: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> float:
    if design.family == "beta":
        return rng.uniform(-3.0, 3.0)
    if not design.is_discrete:
        return 1.0
    if design.family != "binomial" and design.rate > 0.3:
        return rng.uniform(-0.5, 3.0)  # Counts are often large.
    # A count is positive as often as a cloglog response is one.
    chance = MEANS[design.link if design.family == "binomial" else "cloglog"]
    etas = fixed[:300, None] + np.outer(design.spread(x[:300]), NORMAL)
    return optimize.brentq(lambda b: (chance(b + etas) @ MASSES).mean() - design.rate, -40, 10)


def responses(design: Design, eta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    mean, noise = MEANS[design.link](eta), design.dispersion
    return {
        "binomial": lambda: rng.binomial(1, mean),
        "poisson": lambda: rng.poisson(mean),
        "negativebinomial": lambda: rng.poisson(rng.gamma(1 / noise, noise * mean)),
        "gaussian": lambda: rng.normal(mean, noise),
        "gamma": lambda: rng.gamma(noise**-2, noise**2 * mean),
        "beta": lambda: rng.beta(noise * mean, noise * (1 - mean)),
    }[design.family]()


def band(value: float, edges: list[float], spec: str = ",g") -> str:
    place = int(np.searchsorted(edges, value, side="right"))
    ends = [format(edge, spec) for edge in edges]
    if place in (0, len(edges)):
        return f"under {ends[0]}" if place == 0 else f"{ends[-1]} or more"
    return f"{ends[place - 1]} to {ends[place]}"


def features(design: Design) -> dict[str, str]:
    sd = design.sd / (INVERSE_UNIT if design.link == "inverse" else 1.0)
    has_rate = design.family == "binomial" or (design.is_discrete and design.rate <= 0.3)
    return {
        "family": f"{design.family} ({design.link})",
        "groups": band(len(design.sizes), [8, 20, 100, 500]),
        "rows in a group": band(design.sizes.mean(), [4, 10, 40]),
        "sizes": "uneven" if np.ptp(design.sizes) else "even",
        "events": band(design.rate, [0.02, 0.1], ".0%") if has_rate else "not rare",
        "SD": band(sd, [0.5, 1, 2]) if sd else "0",
        "slope": "none" if design.slope_sd is None else "random",
        "factors": design.structure,
    }


def trial(rng: np.random.Generator) -> Trial:
    design = draw_design(rng)
    return Trial(features(design), judge(design, draw_sample(design, rng), rng))


def judge(design: Design, sample: Sample, rng: np.random.Generator) -> dict[Measure, float]:
    identified = design.information >= ENOUGH
    formula = "y ~ x + arm + visit + " + " + ".join(design.bars)
    try:
        fit = hetglmm.glmm(formula, sample.table, family=design.family, link=design.link).fit()
    except ValueError:
        fit = None
    scores = outcomes(fit, identified)
    if fit is not None and fit.converged:
        found = intervals(design, sample, fit, rng) | predictions(design, sample, fit, rng)
        scores |= coverages(design, found, identified)
        scores |= tests(design, sample, fit, rng) | biases(design, sample, fit, identified)
    return scores


def outcomes(fit: hetglmm.GLMMResults | None, identified: bool) -> dict[Measure, float]:
    converged = fit is not None and fit.converged
    scores: dict[Measure, float] = {CONVERGED_OF_ALL: converged}
    return scores | ({REFUSED: fit is None, CONVERGED: converged} if identified else {})


def coverages(design: Design, found: dict[str, float], identified: bool) -> dict[Measure, float]:
    scores = {}
    for name, covered in found.items():
        # With no variance, a group's mean is on the edge of what its interval allows for.
        on_edge = (" group's " in name or "SD" in name) and not design.sd
        scores |= coverage(name, covered, identified and not on_edge)
    return scores


def share_within(truth: object, lower: pd.Series, upper: pd.Series) -> float:
    """Of the intervals that are printed; NaN if none is."""
    covered = (lower <= truth) & (truth <= upper)
    return covered[lower.notna() & upper.notna()].mean()


def printed(shares: dict[str, float]) -> dict[str, float]:
    return {name: share for name, share in shares.items() if not np.isnan(share)}


def intervals(
    design: Design, sample: Sample, fit: hetglmm.GLMMResults, rng: np.random.Generator
) -> dict[str, float]:
    spreads = {"sd(Intercept | g)": design.sd, "sd(Intercept | h)": design.other_sd}
    spreads |= dict.fromkeys(["sd(Residual)", "alpha", "phi"], design.dispersion)
    limits = fit.conf_int()
    truth = pd.concat([sample.beta, pd.Series(spreads)]).reindex(limits.index, fill_value=0.0)
    kinds = {
        "the intercept": "Intercept",
        "an effect within groups": "x|visit",
        "an effect between groups": "arm",
        "Wald's interval for an SD": r"sd\(Intercept",
        "Wald's interval for a dispersion": r"sd\(Residual|alpha|phi",
    }
    shares = {}
    for name, pattern in kinds.items():
        own = limits.index.str.match(pattern)
        shares[name] = share_within(truth[own], limits[0][own], limits[1][own])
    # A profile costs several fits, so only some designs get one.
    if rng.random() < 0.3 * min(1, 500 / len(sample.table)) and "arm[T.b]" in limits.index:
        kinds = {"sd(Intercept | g)": "an SD", "arm[T.b]": "an effect between groups"}
        truth["sd(Intercept | g)"] = design.sd
        for name, (lower, upper) in fit.profile_conf_int(names=list(kinds), n_jobs=1).iterrows():
            holds = np.nan if np.isnan(lower + upper) else float(lower <= truth[name] <= upper)
            shares[f"the profile interval for {kinds[name]}"] = holds
    return printed(shares)


def marginal_means(design: Design, sample: Sample, rows: np.ndarray) -> np.ndarray:
    fixed, spread = sample.fixed[rows], design.spread(sample.table.x.to_numpy()[rows])
    if design.link == "log":
        return np.exp(fixed + 0.5 * spread**2)
    return MEANS[design.link](fixed[:, None] + np.outer(spread, NORMAL)) @ MASSES


def predictions(
    design: Design, sample: Sample, fit: hetglmm.GLMMResults, rng: np.random.Generator
) -> dict[str, float]:
    rows, to_mean = rng.integers(len(sample.table), size=40), MEANS[design.link]
    known = sample.table.iloc[rows]
    new = known.drop(columns=["g", "h"])
    eta = sample.fixed[rows] + design.spread(new.x.to_numpy()) * rng.normal(size=len(rows))
    asked = {
        "a known group's mean": (known, "mean", sample.eta[rows]),
        "a new group's mean": (new, "mean", eta),
        "the mean at zero effects": (new, "fixed", sample.fixed[rows]),
        "the marginal mean": (new, "marginal", None),
    }
    shares = {}
    for name, (table, which, linear) in asked.items():
        frame = fit.get_prediction(table, which).summary_frame()
        truth = marginal_means(design, sample, rows) if linear is None else to_mean(linear)
        shares[name] = share_within(truth, frame.ci_lower, frame.ci_upper)
        if which == "mean" and "pi_lower" in frame:
            shares[name.replace("mean", "next response")] = share_within(
                responses(design, linear, rng), frame.pi_lower, frame.pi_upper
            )
    return printed(shares)


def tests(
    design: Design, sample: Sample, fit: hetglmm.GLMMResults, rng: np.random.Generator
) -> dict[Measure, float]:
    nulls = {"visit": "within groups"}
    nulls |= {} if sample.beta["x"] else {"x": "within groups"}
    has_arm = "arm[T.b]" in fit.params
    nulls |= {"arm": "between groups"} if has_arm and not sample.beta["arm[T.b]"] else {}
    terms, scores = fit.wald_test_terms().table.pvalue, {}
    for term, place in nulls.items():  # If `x` has no effect, it stands for those within groups.
        column = {"x": "x", "arm": "arm[T.b]", "visit": "visit[T.v]"}[term]
        scores |= size(f"a coefficient's test {place}", fit.pvalues[column])
        scores |= size(f"wald_test_terms {place}", terms[term])
    # Each comparison costs a fit, so a design gets one: of the rarer kinds, where it can.
    term = list(nulls)[-1]
    change, name = f"- {term}", f"compare {nulls[term]}"
    if design.structure != "one factor" and not design.other_sd:
        change, name = "- (1 | h)", "compare for a variance"
    elif design.slope_sd == 0.0:
        change = "- (x | g) + (1 | g)" if has_arm else "- (0 + x | g)"
        name = "compare for a variance"
    elif design.slope_sd is None and not design.sd:
        change, name = "- (1 | g)", "compare for a variance"
    elif rng.random() > USUAL_ROWS / len(sample.table):
        return scores
    try:
        table = hetglmm.compare(fit.update(f". ~ . {change}"), fit)
    except ValueError:  # With as many effects as rows, REML may have a maximum and ML none.
        return scores
    return scores | size(name, table.pvalue.iloc[1])


def biases(
    design: Design, sample: Sample, fit: hetglmm.GLMMResults, identified: bool
) -> dict[Measure, float]:
    predicted, scores = fit.predict(which="marginal").to_numpy(), {}
    if design.family == "binomial":
        scores[EVENT_RATE] = predicted.mean() / sample.table.y.mean() - 1
    rows = np.arange(0, len(predicted), 1 + len(predicted) // 200)
    if identified and not np.isnan(predicted[rows]).any():
        scores[ABOVE] = predicted[rows].mean() > marginal_means(design, sample, rows).mean()
    return scores


STUDY = Study(trial, designs=5000)
