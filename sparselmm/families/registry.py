"""The families by name: the built-in ones, those that users register, and those that installed packages offer."""

import inspect
from importlib.metadata import entry_points
from typing import Any

from sparselmm.errors import InputError, did_you_mean
from sparselmm.families.binomial import BetaBinomial, Binomial
from sparselmm.families.continuous import Beta, CensoredGaussian, Gamma
from sparselmm.families.counts import NegativeBinomial, NegativeBinomial1, Poisson
from sparselmm.families.family import Family
from sparselmm.families.ordinal import Ordinal
from sparselmm.messages import advice_on_family

ENTRY_POINT_GROUP = "sparselmm.families"
GAUSSIAN = "gaussian"
CENSORED = "censored_gaussian"

_BUILT_IN: dict[str, type[Family]] = {
    "binomial": Binomial,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "negative_binomial_1": NegativeBinomial1,
    "beta_binomial": BetaBinomial,
    "ordinal": Ordinal,
    "gamma": Gamma,
    "beta": Beta,
    CENSORED: CensoredGaussian,
}
_registered = dict(_BUILT_IN)


def register_family(name: str, family: Any) -> None:
    """Registering a name again replaces the earlier class, unless it is built in."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise InputError(f"Only a subclass of Family can be registered as the family {name!r}, not {family}.")
    if name == GAUSSIAN or _BUILT_IN.get(name, family) is not family:
        raise InputError(f"{name!r} is a built-in family. Register {family.__name__} under another name.")
    _registered[name] = family


def lookup_family(name: Any) -> type[Family]:
    """The class registered as `name`, here or by an installed package."""
    if not isinstance(name, str):
        raise InputError(f'family takes a name such as "binomial", or an instance of a Family, not {name!r}.')
    if name not in _registered:
        offered = entry_points(group=ENTRY_POINT_GROUP)
        if name not in offered.names:
            known = [GAUSSIAN, *_registered, *offered.names]
            guess = advice_on_family(name) or did_you_mean(name, known)
            raise InputError(f"family must be one of {', '.join(map(repr, known))}, not {name!r}.{guess}")
        register_family(name, offered[name].load())
    if inspect.isabstract(_registered[name]):
        raise InputError(
            f"The family {name!r} needs the methods log_density(self, y, eta) and draw(self, random, eta)."
        )
    return _registered[name]


def family_name(family: type[Family]) -> str | None:
    """Its registered name, if it has one."""
    return next((name for name, known in _registered.items() if known is family), None)
