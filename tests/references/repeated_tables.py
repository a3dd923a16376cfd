"""Public longitudinal data, each with the columns `y`, `id`, `visit` and its position `step`."""

from functools import partial

from tests.data import r_data


def _long(table, y, subject, time):
    step = table[time].rank(method="dense").astype(int)
    return table.assign(y=table[y], id=table[subject], step=step, visit=step.map("V{:02}".format))


def depression():
    """A trial with dropout: Beat the Blues."""
    wide = r_data("HSAUR", "BtheB").rename(columns={"bdi.pre": "baseline"}).reset_index()
    table = wide.melt(["index", "drug", "length", "treatment", "baseline"]).dropna()
    return _long(table, "value", "index", "variable").assign(w=1 + table.baseline % 3 / 2)


def jaws():
    return _long(r_data("nlme", "Orthodont"), "distance", "Subject", "age")


def milk():
    """Every third week. Cows leave at different times, and a few miss a week."""
    table = r_data("nlme", "Milk")
    return _long(table[table.Time.isin(range(2, 20, 3))], "protein", "Cow", "Time")


def oats():
    """Four doses within each plot, and three plots within each block. Some yields are left out."""
    table = r_data("nlme", "Oats").assign(plot=lambda t: t.Block + t.Variety)
    return _long(table[table.index % 11 != 3], "yield", "plot", "nitro")


def thinned(package, name):
    """Without some rows, since Kenward and Roger's adjustment is zero in a balanced design."""
    table = r_data(package, name)
    return table[(table.index**2 % 23 > 5) | (table.index % 7 == 0)]


TABLES = {
    "cake_thinned": lambda: thinned("lme4", "cake").assign(heat=lambda t: t.temp / 10 - 20),
    "depression": depression,
    "jaws": jaws,
    "milk": milk,
    "oats": oats,
    **{
        f"{name}_thinned": partial(thinned, "lme4", name)
        for name in ("Dyestuff2", "Penicillin", "sleepstudy")
    },
    "rat_pups": partial(r_data, "nlme", "RatPupWeight"),
}
