"""A whole fit: the choice of its tail, of its covariates and of its working model."""
