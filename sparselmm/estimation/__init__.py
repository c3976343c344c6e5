"""From a design to a solution: each kind of model is laid over the rows, checked, and maximised."""
