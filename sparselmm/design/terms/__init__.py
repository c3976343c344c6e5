"""Each part of a model, encoded and checked on the used rows."""
