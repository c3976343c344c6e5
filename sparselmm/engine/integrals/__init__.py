"""The integral over the random effects of a generalised model, on one chunk: its modes, and the rules around them."""
