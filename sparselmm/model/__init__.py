"""A model is bound to its data, checked and maximised."""
