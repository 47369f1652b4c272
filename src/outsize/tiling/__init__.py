"""How each primitive splits into tiles.

A rule describes a node as *factors*, like the letters of an einsum, and says which factor each axis follows.
A matrix product ``ik,kj->ij`` has two parallel factors and a reduced one:

>>> import jax.numpy as jnp
>>> from outsize.ir.graph import flatten
>>> from outsize.ir.tracing import trace
>>> from outsize.tiling.rules import tiling_of
>>> (node,) = flatten(trace(jnp.dot, jnp.ones((2, 5)), jnp.ones((5, 3))).jaxpr).nodes
>>> [(factor.size, factor.kind.value) for factor in tiling_of(node).factors], tiling_of(node).operands
([(2, 'parallel'), (3, 'parallel'), (5, 'reduced')], [[0, 2], [2, 1]])

`rules` has the types, and `spans` the ranges that tiles cover. Every other file is a family of rules.
"""

from outsize.plugins import import_modules

import_modules(__name__)
