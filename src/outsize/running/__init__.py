"""From a plan to its results: kernels, read-ahead, threads, progress, resuming and clusters."""
