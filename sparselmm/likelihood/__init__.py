"""The likelihood of each kind of model, its gradient and information, and the search for its maximum."""
