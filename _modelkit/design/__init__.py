"""From terms and a table, or from arrays, to the matrices of a model."""
