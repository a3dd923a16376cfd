"""From a formula and a table, or from arrays, to the rows and parts of a cure model."""
