"""The R that is a first-order Markov process plus noise, and the process within it.

An ARMA(1, 1) is one too, though its noise may have either sign. A user's structure is one if its bandwidth is 1.
"""

from dataclasses import replace

from sparselmm.covariance.binding import needs
from sparselmm.covariance.kernels import Added, Kernel, Leaf, Multiplied, Nugget, product_of
from sparselmm.covariance.structure import Residual, ResidualTerm, Sum, option, with_values
from sparselmm.covariance.structures.arma import ARMA


def is_markov_with_noise(residual: Residual) -> bool:
    """Whether a row's covariances with all earlier rows but the last are one multiple of the last one's."""
    parts = residual.parts if isinstance(residual, Sum) else (residual,)
    if not all(isinstance(part, ResidualTerm) for part in parts):
        return False
    correlated = [term for term in parts if term.structure.bandwidth != 0]
    if len(correlated) != 1:
        return False
    (process,) = correlated
    structure = process.structure
    # Another column could put a block's rows out of their order in time, and a visit may have no variance.
    if any((term.coordinates or term.group) and term.where != process.where for term in parts):
        return False
    if len(process.coordinates) != 1 or needs(structure, 1).levels:
        return False
    if type(structure) is not ARMA:
        return structure.bandwidth == 1
    may_repeat_a_time = len(parts) > 1 or option(structure, "nugget") is not False
    return structure.p <= 1 and structure.q <= (0 if may_repeat_a_time else 1)


def markov_part(kernel: Kernel) -> Kernel:
    """The process in the kernel of such an R, up to a factor. So it keeps its correlations at a variance of zero."""
    if isinstance(kernel, Added):
        return Added([markov_part(part) for part in kernel.parts if not _is_noise(part)])
    if isinstance(kernel, Multiplied):
        factors = [part for part in kernel.parts if not (isinstance(part, Leaf) and isinstance(part.structure, Nugget))]
        return product_of([markov_part(part) for part in factors])
    assert isinstance(kernel, Leaf)
    variances = [slot.attribute for slot in kernel.slots if slot.kind.is_variance]
    held: dict[str, float] = dict.fromkeys(variances, 1.0) if len(variances) == 1 else {}
    slots = tuple(slot for slot in kernel.slots if slot.attribute not in held)
    if isinstance(kernel.structure, ARMA):
        held["q"] = 0
        slots = tuple(slot for slot in slots if slot.attribute != "theta")
    return replace(kernel, structure=with_values(kernel.structure, held), slots=slots)


def _is_noise(kernel: Kernel) -> bool:
    if isinstance(kernel, Added):
        return all(map(_is_noise, kernel.parts))
    if isinstance(kernel, Multiplied):
        return any(map(_is_noise, kernel.parts))
    assert isinstance(kernel, Leaf)
    return kernel.structure.bandwidth == 0
