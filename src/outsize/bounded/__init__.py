"""Sizes that depend on the data, rewritten to padded arrays and masks."""

from pathlib import Path

from jax.extend import source_info_util

from outsize.bounded.array import BoundedArray
from outsize.bounded.operations import broadcast, compress, iota, nonzero, unique
from outsize.bounded.transform import dynamic

# Errors name the line of the caller, not a line of this package.
source_info_util.register_exclusion(str(Path(__file__).parent))

__all__ = ["BoundedArray", "broadcast", "compress", "dynamic", "iota", "nonzero", "unique"]
