"""The summary and the figures."""
