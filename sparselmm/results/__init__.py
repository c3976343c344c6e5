"""Results with their labels back on."""
