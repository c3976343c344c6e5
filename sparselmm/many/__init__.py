"""One model fitted to many responses."""

from sparselmm.many.fitting import fit_many

__all__ = ["fit_many"]
