"""Judging the covariance model: intervals, comparisons and diagnostics."""
