"""The plots of mixed models. Import them on first use: matplotlib is slow to load."""
