"""Arrays behind a URL: how to reach them, and how to keep many requests in flight.

Zarr on S3, Google Cloud Storage and the web goes through TensorStore, which decodes as it fetches. Single
files, globs, other services and explicit keys, none of which TensorStore has, go through fsspec.
"""
