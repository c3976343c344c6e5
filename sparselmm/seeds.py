"""From a user's seed to a generator."""

from numbers import Integral

import numpy as np

from sparselmm.errors import InputError

Seed = int | np.random.Generator | np.random.SeedSequence | None


def generator(seed: Seed) -> np.random.Generator:
    """A generator of our own, from which streams can be spawned."""
    try:
        random = np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise InputError(f"seed must be a whole number from 0 up, or a NumPy Generator, not {seed!r}.") from None
    # Spawning from the caller's object would ignore a Generator's state, and would change a SeedSequence.
    return random if isinstance(seed, Integral) else np.random.default_rng(random.integers(2**63, size=4))
