"""Mixed models with any number of crossed or nested grouping factors, on arrays alone."""
