"""Dense linear algebra on matrices that do not fit, by calls of BLAS and LAPACK on tiles.

A `matrix` is a view of a stored array. An operation adds its tasks to an `algorithm`, which knows from
that what it reads and writes. A Cholesky factorisation in five blocks of columns has a stage for each
diagonal tile, one for the tiles under it, and one that writes the result:

>>> import numpy as np
>>> from outsize.external.linalg.cholesky import Cholesky
>>> from outsize.ir.graph import Value
>>> a, factor = (Value([10_000, 10_000], np.dtype("float32")) for _ in range(2))
>>> [stage.tasks for stage in Cholesky(symmetrize=False).stages([a], [factor], memory=2**26)]
[1, 4, 1, 3, 1, 2, 1, 1, 1, 5]

`blas` wraps the routines. Every other file holds an algorithm, and registers itself.
"""

from outsize.plugins import import_modules

import_modules(__name__)
