"""Tools for several studies: combining their tables, and predicting each from the others."""
