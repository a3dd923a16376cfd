"""Fitted mixed models, with their summaries and tables."""
