"""Named axes: `xmap` rewrites a function of one element into plain JAX over whole arrays."""

from outsize.named.mapping import xmap
from outsize.named.resources import SerialLoop

__all__ = ["SerialLoop", "xmap"]
