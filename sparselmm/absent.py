"""A stand-in for rows that a fit does not hold."""

from typing import Any, NoReturn

from sparselmm.errors import InputError


class Absent:
    """Any use of it raises the reason, so no result that needs the rows can come out empty or wrong."""

    def __init__(self, reason: str, error: type[Exception] = InputError) -> None:
        self._reason, self._error = reason, error

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else self._error(self._reason)

    def __len__(self) -> NoReturn:
        raise self._error(self._reason)


def absent(reason: str) -> Any:
    return Absent(reason)
