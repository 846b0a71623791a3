"""The rounding budget: precision classes, and the error that each class allows in each element."""
