"""Coefficients of inbreeding, by Colleau's (2002) indirect method on each sire's own part of the pedigree.

A child's inbreeding is half the relationship of its parents. A sire's column of A = TDTᵀ takes one pass up through
its ancestors, and one down through those and its mates' (Sargolzaei, Iwaisaki and Colleau, 2005).
"""

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.linalg.compiled import compiled


def inbreeding(sires: Ints, dams: Ints, generations: Ints) -> tuple[Floats, Floats]:
    """Each individual's inbreeding F, and the variance of its Mendelian sampling. An unknown parent is −1."""
    has_both = np.flatnonzero((sires >= 0) & (dams >= 0))
    if len(np.unique(dams[has_both])) < len(np.unique(sires[has_both])):  # the sex with fewer parents takes less time
        sires, dams = dams, sires
    children = has_both[np.lexsort((sires[has_both], generations[sires[has_both]]))]
    coefficients = _by_sires(sires, dams, children)
    return coefficients[:-1], 0.5 - (coefficients[sires] + coefficients[dams]) / 4


@compiled
def _by_sires(sires: Ints, dams: Ints, children: Ints) -> Floats:
    """`children` are by sire, with older sires first. Every array ends with an entry for the unknown parent."""
    size = len(sires)
    coefficients = np.zeros(size + 1)
    coefficients[size] = -1  # which gives the right sampling variance to its children
    column = np.zeros(size + 1)
    seen = np.full(size + 1, -1)  # the first child of the last sire whose search reached it
    order, stack = np.empty(size, np.int64), np.empty(size, np.int64)
    first = 0
    while first < len(children):
        sire = sires[children[first]]
        last = first
        while last < len(children) and sires[children[last]] == sire:
            last += 1

        # A depth-first search lists the ancestors of the sire, and then of its mates, with parents before children.
        seen[size] = first
        count = of_sire = 0
        for place in range(first - 1, last):
            stack[0] = sire if place < first else dams[children[place]]
            depth = 0 if seen[stack[0]] == first else 1
            while depth:
                one = stack[depth - 1]
                if seen[sires[one]] != first or seen[dams[one]] != first:
                    stack[depth] = sires[one] if seen[sires[one]] != first else dams[one]
                    depth += 1
                else:
                    seen[one] = first
                    column[one] = 0
                    order[count] = one
                    count += 1
                    depth -= 1
            if place < first:
                of_sire = count

        column[sire] = 1
        for one in order[:of_sire][::-1]:
            column[sires[one]] += column[one] / 2
            column[dams[one]] += column[one] / 2
        column[size] = 0
        for one in order[:count]:
            sampling = 0.5 - (coefficients[sires[one]] + coefficients[dams[one]]) / 4
            column[one] = sampling * column[one] + (column[sires[one]] + column[dams[one]]) / 2
        for child in children[first:last]:
            coefficients[child] = column[dams[child]] / 2
        first = last
    return coefficients
