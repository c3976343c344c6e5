"""The model with known matrices."""
