"""`DiskArray`, and the mode in which plain JAX takes one.

A `DiskArray` is a JAX tracer. Its trace (`mode`) receives each operation after JAX has differentiated and
batched it, and `dispatch` either hands that back to JAX, puts it off (`lazy`), or runs it on the engine
(`calls`):

>>> import numpy as np, outsize as oz
>>> x = oz.DiskArray.from_numpy(np.ones((1000, 8), np.float32))
>>> y = 2 * x + 1
>>> y
DiskArray(float32[1000,8], 31.2 KiB, not computed yet)
>>> float(y.sum())  # one program, which reads x once and never stores y
24000.0
"""

from outsize.disk import dispatch, masks  # noqa: F401  They complete the trace and the array that they import.
