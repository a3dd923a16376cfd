"""A fitted tree as its user sees it."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from _modelkit.arguments import check_alpha
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.survival.followup import FollowUp
from curetree.incidence.tree.conditions import Membership, Range, Split, features_of, read_gate
from curetree.incidence.tree.covariates import SplitVariable
from curetree.incidence.tree.evidence import Evidence
from curetree.incidence.tree.incidence import SoftTree
from curetree.incidence.tree.structure import LEAF, SOFT, subtree_ends
from curetree.incidence.tree.trends import trends
from curetree.likelihood.parts import Incidence

EVERYONE = "all patients"
_LABEL_WIDTH = 59  # leaves room for the figures within 100 columns
_TYPICAL = (
    "Predictions and cure rates average many trees, each grown on imputed cure labels. The rules "
    "are those of the tree nearest to that average."
)
_NO_SPLIT = "The tree makes no split: no covariate improves the fit enough to pay for one."
_SOFT = "A soft split shares patients: 50:50 at the threshold, and 90:10 at the distance shown."
_TREND = "A trend is a gradual change. Its threshold only groups the patients: nothing jumps there."
_WITHIN = "Within: the leaf's cure rate with one covariate set to the value shown."


class Branch(NamedTuple):
    """One node, as plain data. `size` and `cure` describe the patients who meet its rule."""

    node: int  # its position in the fitted tree
    depth: int
    condition: str  # what sets it apart from its sibling
    rule: str  # all the conditions from the root
    blend: float  # NaN if the condition is strictly yes or no, and infinite for a trend
    size: float
    cure: float
    limit: float  # NaN unless it is a leaf
    within: tuple[str, ...]  # of a leaf: how its cure rate still varies, a covariate at a time
    conditions: tuple[Range | Membership, ...] = ()  # what `rule` puts into words

    @property
    def is_leaf(self) -> bool:
        return not math.isnan(self.limit)


@dataclass(frozen=True, repr=False)
class Tree:
    """The tree of a fitted cure model. Print it, or call `rules`.

    A soft split shares a patient near its threshold between both sides. So a leaf's own value is a
    limit, reached only far from every threshold, and the average fitted cure rate of the patients
    who meet its rule is the figure to report. Each leaf also says how that rate varies within it.
    """

    branches: tuple[Branch, ...]
    param_names: tuple[str, ...]
    is_typical: bool = False  # it stands for the many trees that predictions average
    evidence: tuple[Evidence, ...] = ()  # for each leaf; none in a file of format 4 or before
    awaits_evidence: bool = False  # which takes time, and so waits until it is asked for

    @property
    def leaves(self) -> list[Branch]:
        """In the order in which they are printed."""
        return [branch for branch in self.branches if branch.is_leaf]

    @property
    def n_leaves(self) -> int:
        """The number of leaves; 1 if the data support no split."""
        return len(self.leaves)

    def rules(self, alpha: float = 0.05) -> pd.DataFrame:
        """One row for each leaf.

        Parameters
        ----------
        alpha : float
            One minus the coverage of the intervals.

        Returns
        -------
        pandas.DataFrame
            `rule`, in the data's own units; `size`, the number of patients who meet it;
            `cure_rate`, their average fitted probability of cure; `cure_limit`, that
            probability for a patient far inside the rule's thresholds; and `within`, the cure
            rate at different values of the covariates that still matter inside the leaf.
            `ci_lower` and `ci_upper` are limits for `cure_rate` that allow for the search, and
            `kaplan_meier` is where those patients' own curve ends.
        """
        check_alpha(alpha)
        rows = [(b.rule, b.size, b.cure, b.limit, "; ".join(b.within)) for b in self.leaves]
        index = pd.RangeIndex(1, len(rows) + 1, name="leaf")
        table = pd.DataFrame(rows, index, ["rule", "size", "cure_rate", "cure_limit", "within"])
        found = [(*own.limits(alpha), own.kaplan_meier) for own in self.evidence]
        table[["ci_lower", "ci_upper", "kaplan_meier"]] = np.array(found) if found else np.nan
        return table if (table["size"] % 1).any() else table.astype({"size": int})

    def __repr__(self) -> str:
        notes = [line for note in self._notes() for line in textwrap.wrap(note, 100)]
        if self.n_leaves == 1:
            root = self.branches[0]
            rate = f"All {root.size:,.0f} patients: a cure rate of {root.cure:.3f}."
            return "\n".join([*notes, rate])
        lines = list(self._lines())
        width = max(len(label) for label, rest in lines if rest)
        header = f"{'patients':>10}{'cure rate':>11}{'leaf':>6}"
        header += f"{'95% interval':>14}" * bool(self.evidence)
        text = [(label.ljust(width) + rest).rstrip() for label, rest in [("", header), *lines]]
        return "\n".join([*text, "", *notes]).rstrip()

    @property
    def notes(self) -> list[str]:
        """What a reader of the leaves' cure rates must know. Printing the tree says more."""
        return [*self._disagreements(), *self.general_notes]

    @property
    def general_notes(self) -> list[str]:
        """Those of `notes` that are about the kind of tree, and not about its fit."""
        # A node's first side comes straight after it.
        splits = [b for parent, b in itertools.pairwise(self.branches) if b.depth > parent.depth]
        gradual = "; ".join(b.condition for b in splits if b.blend > 0)
        blurred = (
            f"Nothing jumps at these splits, which are gradual: {gradual}. The cure rate varies "
            "within their leaves; print(results.tree) says how much."
        )
        notes = {_TYPICAL: self.is_typical, _NO_SPLIT: self.n_leaves == 1, blurred: gradual}
        return [note for note, applies in notes.items() if applies]

    def _disagreements(self) -> Iterator[str]:
        found = [
            f"leaf {number} ({leaf.rule}), {leaf.cure:.2f} against {own.kaplan_meier:.2f}"
            for number, (leaf, own) in enumerate(zip(self.leaves, self.evidence, strict=False), 1)
            if own.disagrees
        ]
        if found:
            yield (
                "The cure rate disagrees with the end of the patients' own Kaplan-Meier curve in "
                f"{'; '.join(found)}. Either their events were still coming, or the model does not "
                "suit them: look at plot_fit(by='leaf') before you report it."
            )

    def _notes(self) -> list[str]:
        blends = [branch.blend for branch in self.branches]
        notes = {
            _TYPICAL: self.is_typical,
            _NO_SPLIT: self.n_leaves == 1,
            _SOFT: any(map(math.isfinite, blends)),
            _TREND: math.inf in blends,
            _WITHIN: any(branch.within for branch in self.branches),
        }
        return [*self._disagreements(), *(note for note, applies in notes.items() if applies)]

    def _lines(self) -> Iterator[tuple[str, str]]:
        """The label and the figures of each printed line."""
        pending: list[bool] = []  # for each depth: is the second side still to come?
        leaf = 0
        for branch in self.branches:
            is_first = len(pending) < branch.depth
            pending = [*pending[: branch.depth - 1], is_first] if branch.depth else []
            bars = ["|  " if waiting else "   " for waiting in pending[-16:]]
            start = "".join(bars[:-1]) + ("|- " if is_first else "`- ") if bars else ""
            soft = f" (soft {_distance(branch)})" if branch.blend > 0 else ""
            soft = " (trend)" if branch.blend == math.inf else soft
            label = textwrap.wrap(
                branch.condition + (soft if is_first else ""),
                _LABEL_WIDTH,
                initial_indent=start,
                subsequent_indent="".join(bars) + "  ",
                break_on_hyphens=False,
            )
            figures = f"{branch.size:10,.0f}{branch.cure:11.3f}"
            if branch.is_leaf:
                leaf += 1
                figures += f"{leaf:6}"
                if self.evidence:
                    figures += "  {:.2f} to {:.2f}".format(*self.evidence[leaf - 1].limits(0.05))
            yield label[0], figures
            yield from ((line, "") for line in label[1:])
            indent = "".join(bars) + "   "
            for trend in branch.within:
                for line in textwrap.wrap(f"within: {trend}", 100 - len(indent)):
                    yield indent + line, ""


def _distance(branch: Branch) -> str:
    return f"+/-{float(f'{branch.blend:.2g}'):g}"


class Subgroup(NamedTuple):
    """The patients who meet one node's rule."""

    node: int
    depth: int
    condition: str
    blend: float
    conditions: tuple[Range | Membership, ...]
    meets: Bools
    is_leaf: bool


def subgroups(
    tree: SoftTree, rows: FollowUp, z: Floats, variables: Sequence[SplitVariable]
) -> Iterator[Subgroup]:
    """In the order in which they are printed."""
    nodes, ends = tree.nodes, subtree_ends(tree.nodes.kind)

    def visit(
        node: int, depth: int, condition: str, blend: float, known: dict[Any, Any], meets: Bools
    ) -> Iterator[Subgroup]:
        node, split = first_split(node, rows.weight * meets)
        yield Subgroup(node, depth, condition, blend, tuple(known.values()), meets, split is None)
        if split is None:
            return
        for child, side, inside in zip(
            children(node, split), split.sides, (~split.second, split.second), strict=True
        ):
            both = known[side.subject].narrow(side) if side.subject in known else side
            shown = str(side if split.blend > 0 else both)
            yield from visit(
                child, depth + 1, shown, split.blend, known | {side.subject: both}, meets & inside
            )

    def children(node: int, split: Split) -> tuple[int, ...]:
        return (node + 1, int(ends[node + 1]))[:: -1 if split.flipped else 1]

    def first_split(node: int, weight: Floats) -> tuple[int, Split | None]:
        """Pass over gates that send all these patients one way: they act through soft shares."""
        while nodes.kind[node] != LEAF:
            soft = nodes.kind[node] == SOFT
            split = read_gate(nodes.coef[node], soft, tree.coding, variables, z, weight)
            if weight[split.second].any() and weight[~split.second].any():
                return node, split
            node = children(node, split)[int(weight[split.second].any())]
        return node, None

    return visit(0, 0, EVERYONE, math.nan, {}, np.ones(len(z), bool))


def describe(
    tree: SoftTree, rows: FollowUp, z: Floats, variables: Sequence[SplitVariable],
    average: Incidence | None = None,
) -> Tree:  # fmt: skip
    """Read the rules off a tree that was fitted to `rows` and `z`.

    If it stands for an `average` of trees, the cure rates are those of the average.
    """
    model, branches = average or tree, []
    cure, patients = expit(-model.log_odds), rows.patients
    for node, depth, condition, blend, conditions, meets, is_leaf in subgroups(
        tree, rows, z, variables
    ):
        weight, limit, within = rows.weight * meets, math.nan, tuple[str, ...]()
        if is_leaf:
            limit = float(expit(-tree.nodes.coef[node, 0]))
            counted = weight[meets] * max(patients @ meets / weight.sum(), 1.0)
            within = trends(lambda z: expit(-model.predict(z)), z[meets], counted, variables)
        size, mean = float(patients @ meets), float(weight @ cure / weight.sum())
        rule = " and ".join(map(str, conditions)) or EVERYONE
        branches.append(
            Branch(node, depth, condition, rule, blend, size, mean, limit, within, conditions)
        )
    if average is not None:  # an average of trees has no parameters of its own
        return Tree(tuple(branches), (), is_typical=True)
    return Tree(tuple(branches), _parameter_names(tree, branches, variables))


def _parameter_names(
    tree: SoftTree, branches: list[Branch], variables: Sequence[SplitVariable]
) -> tuple[str, ...]:
    """Names for `tree.params`, with leaves and splits numbered in the order they are printed.

    A leaf's parameter is its limiting log-odds of being uncured. A split's are the bias and the
    slopes of its gate, on standardised covariates.
    """
    titles: dict[int, str] = {}
    for word, is_leaf in ("leaf", True), ("split", False):
        shown = [branch.node for branch in branches if branch.is_leaf == is_leaf]
        kind = np.flatnonzero((tree.nodes.kind == LEAF) == is_leaf).tolist()
        shown += [node for node in kind if node not in shown]
        titles |= {node: f"{word}{number}" for number, node in enumerate(shown, 1)}
    features = [feature for variable in variables for feature in features_of(variable)]
    suffixes = ["", *(f".{one}" if isinstance(one, str) else f".[{one}]" for one in features)]
    return tuple(titles[node] + suffixes[feature] for node, feature in np.argwhere(tree.nodes.free))
