"""The likelihood of a mixed model and its maximum, on arrays alone."""
