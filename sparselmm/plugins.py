"""One decorator for both kinds of plug-in."""

from collections.abc import Callable
from typing import Any, TypeVar

from sparselmm.covariance.structure import CovarianceStructure
from sparselmm.covariance.structure import register as register_structure
from sparselmm.errors import InputError
from sparselmm.families.family import Family
from sparselmm.families.registry import register_family

_Class = TypeVar("_Class", bound=type[CovarianceStructure] | type[Family])


def register(name: str) -> Callable[[_Class], _Class]:
    """Let a fit, and a saved fit, refer to the decorated covariance structure or family by `name`.

    Registering a name again replaces the earlier class, as when a notebook's cell is run twice, unless it is built in.
    """
    as_structure = register_structure(name)  # which checks the name

    def decorate(plugin: Any) -> Any:
        if not (isinstance(plugin, type) and issubclass(plugin, CovarianceStructure | Family)):
            raise InputError(
                f"Only a subclass of CovarianceStructure or of Family can be registered as {name!r}, not {plugin}."
            )
        if issubclass(plugin, CovarianceStructure):
            return as_structure(plugin)
        register_family(name, plugin)
        return plugin

    return decorate
