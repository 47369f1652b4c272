"""Zarr v2 and v3, in a folder or behind a URL."""

DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")  # one of these makes a folder a store
