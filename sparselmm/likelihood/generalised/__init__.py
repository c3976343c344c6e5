"""The likelihood of a binary or counted response, with the random effects integrated out."""
