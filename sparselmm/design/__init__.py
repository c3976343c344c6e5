"""A formula and a user's table become checked arrays, with their labels."""

from sparselmm.design.build import Design, build_design
from sparselmm.design.fixed import FixedDesign
from sparselmm.design.grid import to_grid
from sparselmm.design.parts import Axis, AxisRequest, Factor, RandomTerm
from sparselmm.design.rows import Rows

__all__ = ["Axis", "AxisRequest", "Design", "Factor", "FixedDesign", "RandomTerm", "Rows", "build_design", "to_grid"]
