"""A formula and a user's table become a summary and arrays."""
