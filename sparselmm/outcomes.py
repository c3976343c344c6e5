"""The ranges that a response can have. A family declares one, and the design reads the response by it."""

from typing import Literal

Outcome = Literal["measurements", "positive", "proportions", "counts", "successes", "categories"]

DISCRETE = ("counts", "successes", "categories")
