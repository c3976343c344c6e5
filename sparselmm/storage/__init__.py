"""Saved fits. `docs/saving.md` defines the format, whose names must outlive those of the code."""
