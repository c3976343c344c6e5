"""A formula and a user's table become checked arrays, with their labels."""

from sparselmm.design.data.alignment import align
from sparselmm.design.data.columns import Origin
from sparselmm.design.data.grid import to_grid
from sparselmm.design.data.rows import Rows
from sparselmm.design.model.build import Design, build_design
from sparselmm.design.model.new_rows import NewRows, encode_rows, fixed_matrix
from sparselmm.design.model.recipe import Recipe
from sparselmm.design.parts import Axis, AxisRequest, Factor, RandomTerm
from sparselmm.design.terms.fixed import FixedDesign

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
    "fixed_matrix",
    "to_grid",
]
