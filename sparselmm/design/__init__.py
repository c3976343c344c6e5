"""A formula and a user's table become checked arrays, with their labels."""

from sparselmm.design.alignment import align
from sparselmm.design.build import Design, build_design
from sparselmm.design.columns import Origin
from sparselmm.design.fixed import FixedDesign
from sparselmm.design.grid import to_grid
from sparselmm.design.new_rows import NewRows, encode_rows, estimable_rows, fixed_matrix
from sparselmm.design.parts import Axis, AxisRequest, Factor, RandomTerm
from sparselmm.design.recipe import Recipe
from sparselmm.design.rows import Rows

__all__ = [
    "Axis",
    "AxisRequest",
    "Design",
    "Factor",
    "FixedDesign",
    "NewRows",
    "Origin",
    "RandomTerm",
    "Recipe",
    "Rows",
    "align",
    "build_design",
    "encode_rows",
    "estimable_rows",
    "fixed_matrix",
    "to_grid",
]
