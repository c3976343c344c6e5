"""A number that tells whether two tables hold the same rows, in any order and in any container.

Saved fits hold it, so it must never change. That is why it is not pandas' hash.
"""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sparselmm.design.columns import is_category, is_dates, is_labels, standardise

Words = NDArray[np.uint64]


def fingerprint(table: pd.DataFrame) -> int:
    """The sum, modulo 2⁶⁴, of the hashes of the rows of a design's checked columns."""
    if not len(table):
        return 0
    hashes = np.zeros(len(table), np.uint64)
    for name in sorted(table.columns):
        hashes = _mixed(hashes ^ _words(table[name]))
    return int(hashes.sum())


def combined(fingerprints: Iterable[int]) -> int:
    """The fingerprint of a table, from those of its partitions."""
    return sum(fingerprints) % 2**64


def _words(values: pd.Series) -> Words:
    """64 bits for each value, which do not depend on the type that holds it."""
    if is_category(values):
        labels = standardise(pd.Series(values.array.categories), str(values.name))
        return _words(labels.map(str) if is_category(labels) else labels)[values.array.codes]
    if is_labels(values):
        codes, labels = pd.factorize(values)
        digests = b"".join(blake2b(str(label).encode(), digest_size=8).digest() for label in labels)
        return np.frombuffer(digests, "<u8")[codes]
    if is_dates(values) and values.dt.tz is not None:
        values = values.dt.tz_convert(None)
    if values.dtype.kind in "Mm":
        return values.to_numpy(f"{values.dtype.kind}8[us]").view(np.uint64)
    return (values.to_numpy(np.float64) + 0.0).view(np.uint64)  # the sum has no negative zero


def _mixed(words: Words) -> Words:
    """One step of the SplitMix64 generator."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
