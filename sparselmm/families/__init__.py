"""The distributions of the response, and their links."""
