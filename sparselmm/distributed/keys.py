"""A whole number for each level of a grouping, which is the same in every partition."""

import numpy as np
import pandas as pd

from sparselmm.arrays import Ints
from sparselmm.design.columns import folded, is_category, unpadded
from sparselmm.design.formula import Grouping
from sparselmm.design.frame import Table

_INT64_DIGITS = 18  # every whole number with so many fits in an int64


def keys_of(table: Table, grouping: Grouping) -> Ints:
    """A whole number for each row's level, the same in any partition. With no grouping each row is a level."""
    if not grouping or not len(table):
        return np.arange(len(table))
    keys, *others = (_keys(table.series(variable)) for variable in grouping)
    for other in others:
        keys = scrambled(keys) + other
    return keys


def scrambled(keys: Ints) -> Ints:
    """A hash of each key, spread over the whole range of int64."""
    return pd.util.hash_array(keys).view(np.int64)


def _keys(values: pd.Series) -> Ints:
    """Whole numbers stay as they are, so that sorted data are seen to be so."""
    if values.dtype.kind in "iub":
        return values.to_numpy().astype(np.int64, copy=False)
    if values.dtype.kind in "Mm":
        return values.dt.as_unit("us").array.asi8
    if values.dtype.kind == "f":  # a missing value makes floats of one partition's whole numbers
        numbers = values.to_numpy(np.float64)
        whole = (numbers == np.rint(numbers)) & (np.abs(numbers) < 2**63)
        return np.where(whole, np.where(whole, numbers, 0).astype(np.int64), numbers.view(np.int64))
    codes, labels = pd.factorize(values)
    if is_category(values):
        labels = labels.categories[labels.codes]
        if labels.dtype.kind in "iubfMm":
            return _keys(pd.Series(labels))[codes]
    texts = list(map(str, labels.tolist()))
    if not is_category(values):  # spellings of one label must meet in one partition, to be refused
        texts = [unpadded(folded(text)) for text in texts]
    return _text_keys(texts)[codes]


def _text_keys(texts: list[str]) -> Ints:
    keys = pd.util.hash_array(np.array(texts, dtype=object), categorize=False).view(np.int64)
    # A column of objects can hold "308" in one partition, and 308 in another.
    numerals = [index for index, text in enumerate(texts) if text.isdecimal() and len(text) <= _INT64_DIGITS]
    keys[numerals] = [int(texts[index]) for index in numerals]
    return keys
