"""The default incidence: a soft decision tree grown on the observed-data likelihood."""
