"""Distributions of a response, each with its links. Importing a family registers it."""

from _modelkit.families.beta import Beta
from _modelkit.families.beta_binomial import BetaBinomial
from _modelkit.families.binomial import Binomial
from _modelkit.families.cox import Cox
from _modelkit.families.family import Family
from _modelkit.families.gamma import Gamma
from _modelkit.families.gaussian import Gaussian
from _modelkit.families.modified import Dispersed, ZeroInflated
from _modelkit.families.negative_binomial import NegativeBinomial
from _modelkit.families.ordinal import Ordinal
from _modelkit.families.poisson import Poisson
