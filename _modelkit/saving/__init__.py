"""Saved results: the file, the values in it, and what both packages' records share."""
