"""Models whose X, Z, G and R are given as matrices."""
