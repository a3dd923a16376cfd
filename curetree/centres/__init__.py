"""Normal random effects of centres in either part of a cure model, on arrays alone."""
