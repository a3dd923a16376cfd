"""What is asked of a mixed model after the fit: intervals, residuals, tests and new draws."""
