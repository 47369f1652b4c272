"""The back end that runs a plan on the workers of a Dask cluster.

With ``oz.jit(f, cluster=client)``, a pass of 1,000 tiles on two workers becomes about 16 tasks of 64 tiles
each (`splitting`), whose partial results are combined in a tree. Kernels travel as bytes (`export`). Large
arrays stay in files that all workers see, so only small arrays and descriptions pass through the client
(`backend`).
"""
