"""Criteria and likelihood-ratio tests for several fits."""
