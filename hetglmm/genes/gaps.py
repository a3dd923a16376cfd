"""The genes and samples that screening can use despite gaps, by the rule in docs/combining.md."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import SpecificationWarning

from _modelkit.data.values import listing
from _modelkit.design.frame import Frame
from _modelkit.numerics.compiled import Bools, Floats, Ints

_SMALLEST_STUDY = 3  # that can tell its platform from a failed sample
_MOST_DROPPED = 0.1


class Losses(NamedTuple):
    """What gaps cost."""

    absent: Bools  # genes that a whole study lacks
    patchy: Bools  # other genes that a kept sample lacks
    failed: Bools  # samples that lack most of their platform's genes
    costly: Bools  # samples whose gaps would cost most of the genes

    @property
    def genes(self) -> Bools:
        return self.absent | self.patchy

    @property
    def samples(self) -> Bools:
        return self.failed | self.costly


def find_losses(gaps: Bools, groups: Ints, counts: Floats) -> Losses:
    """For samples by genes. `counts` says how many patients each row stands for, and may be 0."""
    n_measured = gaps.shape[1] - gaps.sum(axis=1)
    failed, costly = (counts > 0) & (n_measured == 0), np.zeros(len(gaps), dtype=bool)
    absent = np.zeros(gaps.shape[1], dtype=bool)
    if (used := (counts > 0) & ~failed).any():
        failed[used] = 2 * n_measured[used] < _usual(n_measured[used], groups[used], counts[used])
        used &= ~failed
        for group in np.unique(groups[used & gaps.any(axis=1)]):
            absent |= gaps[used & (groups == group)].all(axis=0)
        costly[used] = _costly(gaps[used][:, ~absent], groups[used], counts[used])
    return Losses(absent, gaps[used & ~costly].any(axis=0) & ~absent, failed, costly)


def _share_as_high(values: Ints, groups: Ints, counts: Floats) -> Floats:
    """For each row, the share of its group whose value is as high or higher."""
    keys = [groups, -values]
    as_high = pd.Series(counts).groupby(keys).sum().groupby(level=0).cumsum()
    return as_high[pd.MultiIndex.from_arrays(keys)].to_numpy() / np.bincount(groups, counts)[groups]


def _usual(n_measured: Ints, groups: Ints, counts: Floats) -> Ints:
    """The median in each row's study, since a small platform is no failure."""

    def medians(groups: Ints) -> Ints:
        lower_half = n_measured * (_share_as_high(n_measured, groups, counts) >= 0.5)
        return pd.Series(lower_half).groupby(groups).transform("max").to_numpy()

    is_small = np.bincount(groups, counts)[groups] < _SMALLEST_STUDY
    return np.where(is_small, medians(np.zeros_like(groups)), medians(groups))


def _costly(gaps: Bools, groups: Ints, counts: Floats) -> Bools:
    """The samples to drop so that genes are left. Those with equally many gaps go together."""
    n_gaps, n_genes = gaps.sum(axis=1), gaps.shape[1]
    if n_genes < 2:
        return np.zeros(len(gaps), dtype=bool)
    may_go = (n_gaps > 0) & (_share_as_high(n_gaps, groups, counts) <= 0.5)
    share = np.where(may_go, _share_as_high(n_gaps * may_go, np.zeros_like(groups), counts), np.inf)
    # A gene's price is the share of the samples that must go before it is whole.
    price = np.max(np.broadcast_to(share[:, None], gaps.shape), axis=0, where=gaps, initial=0.0)
    price.sort()
    n_within_reach = int(np.count_nonzero(price <= _MOST_DROPPED))
    paid = price[max(2, (n_within_reach + 1) // 2) - 1] if n_within_reach >= 2 else 0.0
    # The last resort is the complete samples, if they are half of every study.
    if np.count_nonzero(price <= paid) < max(2, n_genes / 10) and np.isfinite(price).all():
        return may_go
    return share <= paid


def describe_losses(losses: Losses, genes: pd.Index) -> list[str]:
    """Notes that may be saved, so they name neither a sample nor a group."""
    notes = []
    for lost, reason in (
        (losses.absent, "a whole study lacks them"),
        (losses.patchy, "some samples lack them"),
    ):
        if lost.any():
            notes.append(
                f"Left out of screening, because {reason}: {lost.sum():,} of {len(genes):,} genes "
                f"({listing(sorted(genes[lost]))})."
            )
    for lost, reason in (
        (losses.failed, "for lacking most genes"),
        (losses.costly, "with the most gaps, which would have cost most of the genes"),
    ):
        if n := lost.sum():
            notes.append(f"Screening drops {n:,} sample{'s' * int(n > 1)} {reason}.")
    if losses.patchy.sum() > (n_kept := (~losses.genes).sum()):
        notes.append(
            f"Scattered gaps leave {n_kept:,} of the genes. To use more, fill "
            "the gaps in, or remove the samples that have the most."
        )
    return notes


def usable_genes(
    genes: pd.DataFrame,
    frame: Frame,
    groups: Ints,
    observed: Bools | bool = True,
    missing: str = "drop",
) -> tuple[pd.DataFrame, Bools, list[str]]:
    """Leave out the genes with gaps rather than lose their patients, and warn of it.

    `genes` has all of the caller's rows. `groups` describes those of `frame`, and so does
    `observed`, which is False for a row without trials. Returns the genes to screen, which of all
    rows lack any of them, and notes for a summary.
    """
    gaps = np.isnan(genes.to_numpy())
    if not gaps.any():
        return genes, np.zeros(len(genes), dtype=bool), []
    used = gaps[frame.kept]
    losses = find_losses(used, groups, frame.frequencies * observed)
    if missing == "raise" and (gappy := used & ~losses.absent).any():
        raise ValueError(
            f"Values are missing from the genes {listing(genes.columns[gappy.any(axis=0)])} in "
            f"rows {listing(frame.index[gappy.any(axis=1)])}. Fill them in, or use missing='drop' "
            "to leave those genes out."
        )
    notes = describe_losses(losses, genes.columns)
    if losses.genes.any() and (~losses.genes).sum() < 2:
        raise ValueError(" ".join(["Screening needs two genes without gaps.", *notes]))
    if notes:
        rows = [f"The rows dropped are {listing(frame.index[losses.samples])}."]
        message = " ".join(notes + rows * bool(losses.samples.any()))
        warnings.warn(message, SpecificationWarning, stacklevel=3)
    incomplete = gaps[:, ~losses.genes].any(axis=1)
    incomplete[frame.kept] |= losses.samples
    return genes.loc[:, ~losses.genes] if losses.genes.any() else genes, incomplete, notes
