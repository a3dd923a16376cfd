"""Who is cured: regressions, the tree and learners, on arrays."""
