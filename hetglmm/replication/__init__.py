"""Whether an effect replicates: each group's own estimate, and their meta-analysis."""
