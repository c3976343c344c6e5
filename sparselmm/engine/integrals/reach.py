"""How far from its mode a subject's integrand still matters.

Under a heavy-tailed density, a subject whose rows disagree has a mode near each. Those can lie so far apart that one
small rule after another misses the second, and they all agree. So the integrand is scanned across the prior's range.
"""

import numpy as np

from sparselmm.engine.chunks import Chunk
from sparselmm.engine.integrals.modes import Mode
from sparselmm.engine.integrals.nodes import Nodes, Subjects

_SCAN = np.linspace(-6, 6, 241)  # of the spherical effect
_MATTERS = 12  # by which the integrand's logarithm may lie below that at the mode
_CELLS = 2**16  # rows × points at a time


def needed_reach(chunk: Chunk, mode: Mode) -> float:
    """For subjects with one effect, the furthest point that matters, in units of their own nodes' scale."""
    subjects = Subjects.of(chunk)
    # Where every row is concave at the mode, none disagrees with it.
    doubtful = np.flatnonzero(subjects.sums(np.where(mode.derivatives[1] > 0, 1.0, 0.0)))
    if not len(doubtful):
        return 0.0
    nodes = Nodes(subjects, mode, 1)
    rows = np.flatnonzero(np.isin(subjects.of_rows, doubtful))
    own = subjects.sums(np.abs(nodes.loads)).argmax(axis=1)  # with strata, the column of each subject's
    family, y, loads = mode.family.take(rows), mode.y[rows], nodes.loads[rows, own[subjects.of_rows[rows]]]
    first_rows = np.r_[0, np.cumsum(subjects.counts[doubtful])[:-1]]
    centres, scales = nodes.centres[doubtful, own[doubtful]], nodes.scales[doubtful, own[doubtful], own[doubtful]]
    at_zero = mode.eta[rows] - loads * np.repeat(centres, subjects.counts[doubtful])
    peaks = np.add.reduceat(family.kernel(y, mode.eta[rows]).value, first_rows) - centres**2 / 2

    reach = 0.0
    for points in np.array_split(_SCAN[:, None], min(len(_SCAN), len(_SCAN) * len(rows) // _CELLS + 1)):
        heights = np.add.reduceat(family.kernel(y, at_zero + points * loads).value, first_rows, axis=1) - points**2 / 2
        distances = np.abs(points - centres) / scales
        reach = max(reach, float(distances[heights > peaks - _MATTERS].max(initial=0)))
    return reach
