"""The choice of how tests and intervals are made."""

from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Self, TypedDict

from sparselmm.errors import InputError
from sparselmm.wording import require_choice

_CHOICES = {
    "df": ("satterthwaite", "kenward_roger", "between_within", "residual", "asymptotic"),
    "information": ("observed", "expected"),
    "covariance": ("model", "empirical", "bias_reduced", "jackknife"),
}


class Overrides(TypedDict, total=False):
    """The keywords by which a method departs from its fit's defaults."""

    df: str | None
    information: str | None
    covariance: str | None
    cluster: str | None
    confidence: float | None


@dataclass(frozen=True)
class Options:
    gaussian: bool
    restricted: bool
    df: str
    information: str = "observed"
    covariance: str = "model"
    cluster: str | None = None
    confidence: float = 0.95

    @classmethod
    def of_fit(cls, gaussian: bool, restricted: bool, **given: Any) -> Self:
        given = {name: value for name, value in given.items() if value is not None}
        return cls(gaussian, restricted, given.pop("df", "satterthwaite" if gaussian else "asymptotic"), **given)

    def overridden(self, **given: Any) -> Self:
        known = [field.name for field in fields(self)][2:]
        if unknown := sorted(given.keys() - known):
            raise InputError(f"There is no option {unknown[0]!r}. Tests and intervals take {', '.join(known)}.")
        result = replace(self, **{name: value for name, value in given.items() if value is not None})
        if given.get("cluster") and result.covariance == "model":
            raise InputError("cluster applies only to a sandwich. Add covariance='empirical', or leave it out.")
        return result

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_choice(name, value := getattr(self, name), choices)
            if not self.gaussian and value != choices[-1 if name == "df" else 0]:
                raise InputError(
                    f"{name}={value!r} applies only to Gaussian fits; others get Wald tests. Leave it out."
                )
        if not (isinstance(self.confidence, Real) and 0 < self.confidence < 1):
            raise InputError(f"confidence must lie between 0 and 1, as in 0.95, not {self.confidence!r}.")
        if self.cluster is not None and not (self.gaussian and isinstance(self.cluster, str)):
            raise InputError("cluster takes the name of a column, and applies only to Gaussian fits.")
        if self.df == "kenward_roger" and not self.restricted:
            raise InputError("Kenward and Roger's method is for REML. Refit with method='reml', or choose another df.")
        if self.df == "kenward_roger" and self.covariance != "model":
            raise InputError(
                f"df='kenward_roger' adjusts the model's covariance, so it does not go with {self.covariance!r}. "
                "Use df='satterthwaite' with a sandwich."
            )

    @property
    def record(self) -> dict[str, Any]:
        """What a result says of how it was made."""
        cluster = {"cluster": self.cluster} if self.cluster and self.covariance != "model" else {}
        choices = {"df_method": self.df, "information": self.information, "covariance": self.covariance}
        return choices | cluster | {"confidence": self.confidence}
