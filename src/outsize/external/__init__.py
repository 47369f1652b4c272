"""External operations: work on stored arrays that no loop over tiles can do.

Each file holds one algorithm whole: the rewrite that says when to use it, its type, its cost and its work.
A sort of a billion numbers in 64 MiB makes sorted runs, and then merges them twice:

>>> from outsize.external.sort import SortRows
>>> from outsize.ir.graph import Value
>>> import numpy as np
>>> x, y = (Value([10**9], np.dtype("float32")) for _ in range(2))
>>> [stage.tasks for stage in SortRows(keys=1).stages([x], [y], memory=2**26)]
[775, 25, 1]

`base` has the types. Every other file here is imported, and registers itself.
"""

from outsize.plugins import import_modules

import_modules(__name__)
