"""The sampling distribution of the fixed effects."""
