"""The defaults, judged over designs drawn at random."""
