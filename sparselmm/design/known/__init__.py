"""A user's own X, Z, G and R, read and checked."""
