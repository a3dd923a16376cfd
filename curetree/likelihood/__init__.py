"""Fitting a mixture cure model from arrays: the rows, the two parts and the EM loop."""
