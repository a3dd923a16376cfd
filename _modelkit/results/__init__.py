"""What all results share: tests, intervals, summaries and tables."""
