"""What is asked of a cure model after the fit: predictions, intervals and new draws."""
