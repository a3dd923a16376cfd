"""Linear models through the covariance of their responses: correlated residuals, Kenward-Roger."""
