"""The values in the caller's columns, whatever holds them."""
