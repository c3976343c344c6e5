"""Missing visits: their patterns in observed data, and mechanisms that make them in complete data."""

from sparselmm.missing.observed import patterns

__all__ = ["patterns"]
