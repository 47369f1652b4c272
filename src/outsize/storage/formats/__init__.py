"""One module for each file format: how to list its arrays, and how to lay out new ones."""
