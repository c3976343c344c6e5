"""Times sparselmm beside other packages. See README.md in this folder."""
