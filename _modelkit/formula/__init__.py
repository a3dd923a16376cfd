"""From the text of a formula to terms that can be evaluated on any rows."""
