"""A maximum of each kind of likelihood, with what is computed from it on first use."""
