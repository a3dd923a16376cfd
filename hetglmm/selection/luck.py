"""How good the best of many useless variables looks."""

from scipy.special import chdtri

from _modelkit.numerics.compiled import Floats

# The chance, at most, that a search of noise finds something.
LEVEL = 0.05


def luck(searched: Floats | int) -> Floats:
    """By how much the best of so many useless variables seldom lowers the deviance."""
    return chdtri(1, LEVEL / searched)
