"""The climb to a maximum, and the search for the highest. It knows no model."""
