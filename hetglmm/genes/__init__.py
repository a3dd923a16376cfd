"""Tables of gene expression: reading them, their gaps, and joining those of several studies."""
