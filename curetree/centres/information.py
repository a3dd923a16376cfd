"""The score and observed information of a cure model whose centres are integrated out.

By Louis's identity the information is the mean of that with the effects known, less the variance of
the score. The first part has the form of an ordinary cure model's, so the latency eliminates its
baseline from it. The second is taken along the parameters and the baseline's smooth changes.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats, floats
from curetree.centres.laws import Law
from curetree.centres.nodes import Posterior, Terms, derivatives_at_nodes
from curetree.latency.smooth import with_smooth_changes
from curetree.likelihood.information import profile_concave
from curetree.likelihood.parts import Latency, Profiled
from curetree.likelihood.row import Exposure

_STEP = 1e-6
_CELLS_AT_ONCE = 1_000_000


class Slopes(NamedTuple):
    """The rows' mean derivatives, with the effects known, in the log-odds ζ and the hazards."""

    at_exit: Exposure
    at_entry: Exposure | None
    residual: Floats  # in ζ
    curvature: Floats  # the information in ζ that the exposures leave out
    stretch: Floats  # da/dζ, by terms
    spacing: Floats  # du/dH

    @classmethod
    def of(
        cls, terms: Terms, link: Law, law: Law, posterior: Posterior, n: int, is_delayed: bool
    ) -> Self:
        (a, u), weight = posterior.predictors, terms.counted
        in_a, in_u, aa, au, uu, _ = posterior.means
        with np.errstate(all="ignore"):
            stretch, bend = link.stretch(a)
            cumhaz, log_rate, rise, turn = law.standard(u)
            spacing = np.where((cumhaz > 1e-100) & (np.abs(u) < 500), np.exp(-log_rate), 0.0)
            in_u, uu = in_u - terms.event * rise, uu + terms.event * turn
            variance = -(uu + in_u * rise) * spacing**2
            tilt = np.where(variance != 0, au * stretch * spacing / variance, 0.0)
        curvature = weight * ((aa + in_a * bend) * stretch**2 + variance * tilt**2)
        placed = np.zeros((3, 2 * n))
        placed[:, terms.place] = np.abs(weight) * -in_u * spacing, np.abs(weight) * variance, tilt
        return cls(
            Exposure(*placed[:, :n]),
            Exposure(*placed[:, n:]) if is_delayed else None,
            floats(np.bincount(terms.row, weight * in_a * stretch, n)),
            floats(np.bincount(terms.row, curvature, n)),
            stretch,
            spacing,
        )


class Expansion(NamedTuple):
    """In both parts' parameters, then the baseline's smooth changes, then those of Γ."""

    known: Profiled  # with the effects known, and without Γ
    score: Floats
    information: Floats
    following: Floats  # how each centre's α moves: centres by effects by parameters


def expand_centres(
    terms: Terms,
    laws: tuple[int, int],
    gamma: Floats,
    basis: Floats,
    posterior: Posterior,
    slopes: Slopes,
    latency: Latency,
    predictor: Callable[[Latency], Floats],
    jacobian: Floats,
) -> Expansion | None:
    """`basis` has the change of Γ for each of its parameters, and `predictor` gives the terms' u.

    The score lacks the incidence's own share, as in `Latency.profile`.
    """
    known = profile_concave(latency, jacobian, slopes.at_exit, slopes.at_entry)
    if known is None or not np.isfinite(known.information).all():
        return None
    split, rank = jacobian.shape[1], len(gamma)
    known.information[:split, :split] += (jacobian.T * slopes.curvature) @ jacobian
    # The parameters move u with the baseline following, which differences show for any latency.
    count = len(known.score)
    origin, *moved = (predictor(known.move(step, _STEP)) for step in np.eye(count + 1, count, -1))
    known, changes = with_smooth_changes(latency, known, slopes.at_exit, slopes.at_entry)
    size = len(known.score)
    directions = np.zeros((2, size + rank, len(terms.row)))
    directions[0, :split] = jacobian[terms.row].T * slopes.stretch
    directions[1, :count] = (np.reshape(moved, (count, len(origin))) - origin) / _STEP
    directions[1, count:size] = changes[:, terms.place] * slopes.spacing
    for effect, column in enumerate(terms.Zt):
        directions[int(effect >= terms.split), size + effect] = column

    score = np.append(known.score, np.zeros(len(basis)))
    information, following = np.zeros((len(score), len(score))), []
    information[:size, :size] = known.information
    stride = max(_CELLS_AT_ONCE // (len(posterior.z) * rank * (len(score) + rank)), 1)
    for first in range(0, len(terms.repeats), stride):
        some = slice(first, first + stride)
        at_nodes = derivatives_at_nodes(terms, laws, gamma, posterior, directions, some)
        rule = posterior.heights[some], posterior.nodes(some), terms.repeats[some]
        following.append(_add_centres(score, information, gamma, basis, *rule, *at_nodes))
    if not np.isfinite(information).all():
        return None
    return Expansion(known, score, information, np.concatenate(following))


def _add_centres(
    score: Floats,
    information: Floats,
    gamma: Floats,
    basis: Floats,
    heights: Floats,
    nodes: Floats,
    repeats: Floats,
    scores: Floats,
    cross: Floats,
) -> Floats:
    """Add what not knowing these centres' effects changes, and return how their α follows.

    In a large centre both parts of Louis's identity are large, and nearly cancel. So α is first
    made to move with each parameter, which is exact and leaves little variance to integrate.
    """
    (count, width, rank), size = nodes.shape, len(score) - len(basis)
    in_effects, among = scores[..., size:], cross[..., size:]
    changes = (nodes @ basis.reshape(-1, rank).T).reshape(count, width, len(basis), rank)
    in_gamma = (changes * in_effects[:, :, None]).sum(axis=3)
    pulled = changes @ among

    def mean(values: Floats) -> Floats:
        flat = heights[:, None] @ values.reshape(count, width, -1)
        return flat.reshape(count, *values.shape[2:])

    counted = heights * repeats[:, None]
    weighted = changes * counted[..., None, None]
    beside = np.tensordot(weighted, cross[..., :size], ((0, 1, 3), (0, 1, 2)))
    information[size:, :size] += beside
    information[:size, size:] += beside.T
    information[size:, size:] += np.tensordot(weighted, pulled, ((0, 1, 3), (0, 1, 3)))
    score[size:] += repeats @ mean(in_gamma)

    with_gamma = mean(pulled) @ gamma - np.tensordot(mean(in_effects), basis, (1, 1))
    with_alpha = np.concatenate((gamma.T @ mean(cross)[..., :size], with_gamma.mT), axis=2)
    curvature = np.eye(rank) + gamma.T @ mean(among) @ gamma
    values, vectors = np.linalg.eigh(np.nan_to_num(curvature))
    following = -(vectors / values.clip(min=0.25)[:, None]) @ vectors.mT @ with_alpha
    in_alpha = in_effects @ gamma - nodes
    moving = np.concatenate((scores[..., :size], in_gamma), axis=2) + in_alpha @ following
    moving = (moving - mean(moving)[:, None]) * np.sqrt(counted)[..., None]
    half = np.tensordot(
        following * repeats[:, None, None], with_alpha + 0.5 * curvature @ following, ((0, 1),) * 2
    )
    information += half + half.T - np.tensordot(moving, moving, ((0, 1),) * 2)
    # The mean score in α is zero but for the rule's error, which this takes out of the others.
    score += repeats @ (mean(in_alpha)[:, None] @ following)[:, 0]
    return following
