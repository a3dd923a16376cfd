"""Cox models: counts whose offset, the baseline hazard, is profiled out of every likelihood."""
