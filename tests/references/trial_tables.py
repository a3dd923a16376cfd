"""Public tables for the other families, marginal means and tests of terms."""

from functools import partial

from tests.data import r_data


def arthritis():
    """A rheumatoid arthritis trial, scored from 1 to 5 at three visits."""
    table = r_data("multgee", "arthritis").dropna()
    return table.assign(trt=table.trt.map({1: "placebo", 2: "drug"}), sex=table.sex - 1)


def beat_the_blues():
    """A trial in depression, with a row for each visit that took place."""
    wide = r_data("HSAUR", "BtheB").rename(columns={"bdi.pre": "pre"}).reset_index(names="id")
    long = wide.melt(
        ["id", "drug", "length", "treatment", "pre"], var_name="visit", value_name="bdi"
    )
    return long.dropna().assign(month=lambda rows: rows.visit.str[4].astype(int))


def gappy_oats():
    """A split plot that has lost two cells, and some more plots."""
    table = r_data("nlme", "Oats").rename(columns={"yield": "crop"}).drop(index=[1, 14, 40, 63])
    lost = (table.Variety == "Victory") & (table.nitro == 0.6)
    return table[~(lost | ((table.Variety == "Marvellous") & (table.nitro == 0.2)))]


TRIAL_TABLES = {
    "arthritis": arthritis,
    "blues": beat_the_blues,
    "gappy_oats": gappy_oats,
    "biochemists": partial(r_data, "pscl", "bioChemists"),
    "pups": partial(r_data, "nlme", "RatPupWeight"),
    **{name: partial(r_data, "aod", name) for name in ("orob2", "antibio")},
    **{name: partial(r_data, "ordinal", name) for name in ("soup", "wine")},
}
