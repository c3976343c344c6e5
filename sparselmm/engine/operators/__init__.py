"""A covariance as an operator, over rows or over a term's levels: one interface, and a file for each form."""
