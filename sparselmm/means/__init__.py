"""Least-squares means and type III tests."""
