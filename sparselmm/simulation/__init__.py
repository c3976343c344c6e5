"""Draws from a fitted or a stated model, and the parametric bootstrap."""
