"""What follows from a maximum: standard errors, degrees of freedom, tests and predictions, on plain arrays."""
