"""Runs, unseen, before the examples of each page."""

import warnings

import matplotlib
import pandas
from IPython import get_ipython
from IPython.core.pylabtools import select_figure_formats

for category in (FutureWarning, RuntimeWarning, UserWarning):
    warnings.simplefilter("error", category)
warnings.filterwarnings("error", category=DeprecationWarning, module="__main__")

# Show the value of every line. A plot is such a value, so no backend may show it again.
get_ipython().ast_node_interactivity = "all"
matplotlib.use("Agg")
select_figure_formats(get_ipython(), {"retina"})
pandas.set_option("display.max_rows", 12, "display.min_rows", 6, "display.precision", 3)
pandas.set_option("display.width", 100, "display.max_columns", 20, "display.max_colwidth", 80)
