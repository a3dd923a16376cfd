"""Speed and accuracy against the targets. Run them with `make bench`."""
