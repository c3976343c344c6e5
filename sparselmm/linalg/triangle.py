"""The R of a tall matrix's QR decomposition."""

import numpy as np
from scipy.linalg import lapack

from sparselmm.arrays import Floats


def triangle(*columns: Floats, origin: Floats | None = None) -> Floats:
    """The square upper-triangular R of these arrays side by side, by Householder steps on pieces that fit in cache.

    An `origin` is subtracted from each row.
    """
    columns = tuple(array.reshape(len(array), -1) for array in columns)
    width = sum(array.shape[1] for array in columns)
    step = max(2**15 // width, 8 * width)
    upper = np.zeros((width, width))
    for start in range(0, len(columns[0]), step):
        pieces = [array[start : start + step] for array in columns]
        stacked = np.empty((width + len(pieces[0]), width), order="F")
        stacked[:width] = upper
        np.concatenate(pieces, axis=1, out=stacked[width:])
        if origin is not None:
            stacked[width:] -= origin
        upper = np.triu(lapack.dgeqrf(stacked, lwork=64 * width, overwrite_a=True)[0][:width])
    return upper
