"""The built-in structures."""
