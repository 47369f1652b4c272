"""One call of a traced program: its settings, where its results go, its plan, and its run.

Both front ends, `oz.jit` and plain JAX on `DiskArray`s, come down to an `Executable`. It takes sources and
arrays, and knows nothing of `DiskArray`:

>>> import numpy as np
>>> from outsize.engine.executable import Executable
>>> from outsize.engine.options import CallOptions
>>> from outsize.engine.placement import MemorySpace, ResultRequest
>>> from outsize.ir.tracing import trace
>>> x = np.ones((100_000, 2), np.float32)
>>> total = Executable(trace(lambda x: x.sum(0), x).jaxpr)
>>> total.run([x], ResultRequest([MemorySpace.HOST]), CallOptions.within(2**18))
[array([100000., 100000.], dtype=float32)]
"""
