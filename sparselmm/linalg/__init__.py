"""Factorisations of symmetric positive definite matrices whose pattern is analysed once."""

from sparselmm.linalg.blocks import BlockCholesky
from sparselmm.linalg.factorisation import Factorisation, SparsePattern
from sparselmm.linalg.memory import require_memory
from sparselmm.linalg.pattern import analyse
from sparselmm.linalg.solvers import NotPositiveDefinite, choose_solver
from sparselmm.linalg.threads import one_thread

__all__ = [
    "BlockCholesky",
    "Factorisation",
    "NotPositiveDefinite",
    "SparsePattern",
    "analyse",
    "choose_solver",
    "one_thread",
    "require_memory",
]
