"""The plots of cure models. Import them on first use: matplotlib is slow to load."""
