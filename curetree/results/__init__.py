"""A fitted cure model, with its summary and tables."""
