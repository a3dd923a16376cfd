"""When the uncured have the event: Cox, AFT and parametric models, on arrays."""
