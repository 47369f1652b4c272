"""Rewrites: other ways to compute a node, which tile better or cost less.

A rewrite looks at one node and at whatever leads to it, and answers with a JAX function to use instead.
Here `variance` replaces a pattern of four nodes, so that the sum of squares need not wait for the mean:

>>> import jax
>>> from outsize.ir.graph import flatten
>>> from outsize.ir.tracing import trace
>>> from outsize.machine import Machine
>>> from outsize.rewrites.registry import RewriteContext, apply_rewrites
>>> program = trace(lambda x: ((x - x.mean()) ** 2).sum(), jax.ShapeDtypeStruct((10**9,), "float32"))
>>> apply_rewrites(flatten(program.jaxpr), RewriteContext(Machine(budget=2**30)))
%0: float32[] = deviations(in0)
return %0

`registry` has the types. Every other file here is imported, and registers its rewrites with ``@rewrite``.
"""

from outsize.plugins import import_modules

import_modules(__name__)
