"""A fitted tree as its user sees it."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.compiled import Bools, Floats
from curetree.solver.followup import FollowUp
from curetree.tree.conditions import read_gate
from curetree.tree.covariates import Variable
from curetree.tree.incidence import SoftTree
from curetree.tree.structure import LEAF, subtree_ends

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

EVERYONE = "all patients"
_LABEL_WIDTH = 66  # leaves room for the figures within 100 columns


class Branch(NamedTuple):
    """One node, as plain data. `size` and `cure` describe the patients who meet its rule."""

    node: int  # its position in the fitted tree
    depth: int
    condition: str  # what sets it apart from its sibling
    rule: str  # all the conditions from the root
    blend: float  # NaN if the condition is strictly yes or no
    size: float
    cure: float
    limit: float  # NaN unless it is a leaf

    @property
    def is_leaf(self) -> bool:
        return not math.isnan(self.limit)


@dataclass(frozen=True, repr=False)
class Tree:
    """The tree of a fitted cure model. Print it, or call `rules`.

    A split on a numeric covariate is soft: a patient near its threshold is shared between both
    sides. So a leaf's own value is a limit, reached only far from every threshold, and the average
    fitted cure rate of the patients who meet its rule is the figure to report.
    """

    branches: tuple[Branch, ...]
    param_names: tuple[str, ...]

    @property
    def n_leaves(self) -> int:
        """The number of leaves; 1 if the data support no split."""
        return sum(branch.is_leaf for branch in self.branches)

    def rules(self) -> pd.DataFrame:
        """One row for each leaf.

        Returns
        -------
        pandas.DataFrame
            `rule`, in the data's own units; `size`, the number of patients who meet it;
            `cure_rate`, their average fitted probability of cure; and `cure_limit`, that
            probability for a patient far inside the rule's thresholds.
        """
        rows = [(b.rule, b.size, b.cure, b.limit) for b in self.branches if b.is_leaf]
        index = pd.RangeIndex(1, len(rows) + 1, name="leaf")
        table = pd.DataFrame(rows, index, ["rule", "size", "cure_rate", "cure_limit"])
        return table if (table["size"] % 1).any() else table.astype({"size": int})

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the rules, with each leaf's size and average fitted cure rate.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; the text shrinks to fit. By default, a new figure of the right size.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from curetree.tree.plot import draw_tree

        return draw_tree(self, ax)

    def __repr__(self) -> str:
        if self.n_leaves == 1:
            root = self.branches[0]
            return (
                "The tree makes no split: no covariate improves the fit enough to pay for one.\n"
                f"All {root.size:,.0f} patients have a cure rate of {root.cure:.3f}."
            )
        lines = list(self._lines())
        width = max(len(label) for label, _ in lines)
        header = f"{'patients':>10}{'cure rate':>11}{'limit':>7}{'leaf':>6}"
        text = [(label.ljust(width) + rest).rstrip() for label, rest in [("", header), *lines]]
        if any(branch.blend > 0 for branch in self.branches):
            text += [
                "",
                "Soft splits share patients: 50:50 at the threshold, 90:10 at the distance shown.",
                "Cure rate: the average fitted value. Limit: the value far from every threshold.",
            ]
        return "\n".join(text)

    def _lines(self) -> Iterator[tuple[str, str]]:
        """The label and the figures of each printed line."""
        pending: list[bool] = []  # for each depth: is the second side still to come?
        leaf = 0
        for branch in self.branches:
            is_first = len(pending) < branch.depth
            pending = [*pending[: branch.depth - 1], is_first] if branch.depth else []
            bars = ["|  " if waiting else "   " for waiting in pending[-16:]]
            start = "".join(bars[:-1]) + ("|- " if is_first else "`- ") if bars else ""
            soft = f" (soft +/-{float(f'{branch.blend:.2g}'):g})" if branch.blend > 0 else ""
            label = textwrap.wrap(
                branch.condition + (soft if is_first else ""),
                _LABEL_WIDTH,
                initial_indent=start,
                subsequent_indent="".join(bars) + "  ",
                break_on_hyphens=False,
            )
            figures = f"{branch.size:10,.0f}{branch.cure:11.3f}".replace("nan", "  -")
            if branch.is_leaf:
                leaf += 1
                figures += f"{branch.limit:7.3f}{leaf:6}"
            yield label[0], figures
            yield from ((line, "") for line in label[1:])


def describe(tree: SoftTree, rows: FollowUp, z: Floats, variables: Sequence[Variable]) -> Tree:
    """Read the rules off a tree that was fitted to `rows` and `z`."""
    nodes, cure, weight = tree.nodes, expit(-tree.log_odds), rows.weight
    ends = subtree_ends(nodes.kind)
    branches: list[Branch] = []

    def visit(
        node: int, depth: int, condition: str, blend: float, known: dict[str, Any], meets: Bools
    ) -> None:
        size = float(weight[meets].sum())
        mean = float(weight[meets] @ cure[meets]) / size if size else math.nan
        limit = float(expit(-nodes.coef[node, 0])) if nodes.kind[node] == LEAF else math.nan
        rule = " and ".join(map(str, known.values())) or EVERYONE
        branches.append(Branch(node, depth, condition, rule, blend, size, mean, limit))
        if nodes.kind[node] == LEAF:
            return
        split = read_gate(nodes.coef[node], tree.coding, variables, z)
        children = (node + 1, int(ends[node + 1]))[:: -1 if split.flipped else 1]
        for child, side, inside in zip(
            children, split.sides, (~split.second, split.second), strict=True
        ):
            both = known[side.subject].narrow(side) if side.subject in known else side
            shown = str(side if split.blend > 0 else both)
            visit(
                child, depth + 1, shown, split.blend, known | {side.subject: both}, meets & inside
            )

    visit(0, 0, EVERYONE, math.nan, {}, np.ones(len(z), bool))
    return Tree(tuple(branches), _parameter_names(tree, branches, variables))


def _parameter_names(
    tree: SoftTree, branches: list[Branch], variables: Sequence[Variable]
) -> tuple[str, ...]:
    """Names for `tree.params`, with leaves and splits numbered in the order they are printed.

    A leaf's parameter is its limiting log-odds of being uncured. A split's are the bias and the
    slopes of its gate, on standardised covariates.
    """
    titles: dict[int, str] = {}
    for word, is_leaf in ("leaf", True), ("split", False):
        shown = [branch.node for branch in branches if branch.is_leaf == is_leaf]
        titles |= {node: f"{word}{number}" for number, node in enumerate(shown, 1)}
    suffixes = ["", *(f".{name}" for variable in variables for name in variable.feature_names)]
    return tuple(titles[node] + suffixes[feature] for node, feature in np.argwhere(tree.nodes.free))
