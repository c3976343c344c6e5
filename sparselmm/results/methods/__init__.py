"""The methods of `Fit`, a few lines each, by subject."""
