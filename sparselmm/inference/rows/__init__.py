"""The law of new and of missed rows."""
