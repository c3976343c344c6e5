"""Seeded simulation studies. Each runs as `python -m benchmarks.studies.<name>`."""
