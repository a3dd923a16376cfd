"""Parts of a penalized fit that are learned from held-out groups."""
