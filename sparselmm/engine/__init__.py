"""The likelihood and its derivatives, on plain arrays."""
