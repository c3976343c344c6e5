"""A whole model's design, and the encoding of other rows as its own were."""
