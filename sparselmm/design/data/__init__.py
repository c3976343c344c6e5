"""A user's containers, columns and labels, and the way back to them."""
