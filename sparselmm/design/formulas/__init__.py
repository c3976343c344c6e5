"""The text of a formula, parsed and vetted, and the running of its expressions."""
