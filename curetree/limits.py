"""The largest requests that are carried out. Each is far above what a study needs."""

from _modelkit.limits import EFRON_EVENTS as EFRON_EVENTS
from _modelkit.limits import PREDICTED_CELLS as PREDICTED_CELLS
from _modelkit.limits import refuse_over as refuse_over

SIMULATED_ROWS = 50_000_000
GRID_POINTS = 50_000  # of a partial dependence
FOLDS = 200
FOREST_TREES, BOOSTED_TREES = 1_000, 10_000
HIDDEN_UNITS = 4_096  # of a network, over all its layers
SPLINE_DF = 20  # of a flexible latency
MEANS = 1_000  # marginal means in one table, whose covariance is a full square
RANDOM_EFFECTS = 6  # of a centre, in both parts together; the nodes grow as a power of it
