"""From a formula and a table, or from arrays, to the matrices of a mixed model."""
