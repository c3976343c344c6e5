"""Values to and from JSON's types. Any other type is an object of one entry, named for the type."""

import datetime
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sparselmm.design.columns import zone_name


class Record(NamedTuple):
    """How the objects of one class are written. Neither the class's name nor its attributes' names reach the text."""

    tag: str
    type: type
    attributes: Mapping[str, str]  # key in the text -> attribute of the object


def pack(value: Any, records: Sequence[Record] = ()) -> Any:
    """The value in JSON's types. Raises TypeError for a value that has no such form."""
    inner = partial(pack, records=records)
    match value:
        case np.datetime64() | datetime.datetime():
            date = pd.Timestamp(value)
            return {"timestamp": [date.isoformat(), zone_name(date.tz), date.unit]}
        case np.timedelta64() | datetime.timedelta():
            duration = pd.Timedelta(value)
            return {"duration": [int(duration.to_timedelta64().astype(np.int64)), duration.unit]}
        case np.number() | np.bool_() | np.str_():
            return pack(value.item())
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return list(map(inner, value))
        case tuple():
            return {"tuple": list(map(inner, value))}
        case Mapping():
            return {"mapping": [[inner(key), inner(item)] for key, item in value.items()]}
        case np.ndarray() if value.dtype.kind in "fiubUO":
            return {"array": [pack(value.ravel().tolist()), list(value.shape)]}
        case pd.Index():
            return {"index": pack(value.tolist())}
        case pd.Interval():
            return {"interval": pack([value.left, value.right, value.closed])}
        case pd.Period():
            return {"period": [value.ordinal, value.freqstr]}
        case datetime.date() | datetime.time() | Decimal():
            return {type(value).__name__.lower(): str(value)}
        case bytes():
            return {"bytes": value.hex()}
    for record in records:
        if type(value) is record.type:
            return {record.tag: {key: inner(getattr(value, name)) for key, name in record.attributes.items()}}
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def unpack(packed: Any, records: Sequence[Record] = ()) -> Any:
    """The inverse of `pack`. It makes no objects but those of `_READERS` and `records`."""
    if isinstance(packed, list):
        return [unpack(item, records) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((tag, content),) = packed.items()
    for record in records:
        if tag == record.tag:
            return record.type(**{record.attributes[key]: unpack(item, records) for key, item in content.items()})
    return _READERS[tag](unpack(content, records))


def _timestamp(text: str, zone: str | None, unit: str) -> pd.Timestamp:
    date = pd.Timestamp(text).as_unit(unit)
    return date if zone is None else date.tz_convert(zone)


_READERS: dict[str, Callable[[Any], Any]] = {
    "timestamp": lambda parts: _timestamp(*parts),
    "duration": lambda parts: pd.Timedelta(np.timedelta64(*parts)),
    "float": float,
    "tuple": tuple,
    "mapping": dict,
    "array": lambda parts: np.array(parts[0]).reshape(parts[1]),
    "index": lambda labels: pd.Index(labels, tupleize_cols=False),
    "interval": lambda parts: pd.Interval(*parts),
    "period": lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "decimal": Decimal,
    "bytes": bytes.fromhex,
}
