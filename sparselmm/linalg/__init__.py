"""Sparse factors and selected inverses."""
