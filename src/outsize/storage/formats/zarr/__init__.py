"""Zarr v2 and v3, in a folder or behind a URL."""
