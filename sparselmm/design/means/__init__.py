"""The contrasts behind least-squares means and type III tests."""
