"""For each primitive, how it splits. Importing the families fills the registries."""

from outsize.tiling import (  # noqa: F401
    carries,
    convolution,
    elementwise,
    indexing,
    linalg,
    lookups,
    moments,
    random,
    reductions,
    shapes,
    slices,
    sorting,
    symmetric,
)
