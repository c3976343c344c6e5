"""Labelled predictions, draws and imputations."""
