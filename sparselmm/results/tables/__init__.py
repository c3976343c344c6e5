"""Labelled tables and matrices."""
