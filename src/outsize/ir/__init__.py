"""From a Python function to a flat graph, and the tools for walking and rebuilding programs.

`tracing` gives a `Program`, which holds a jaxpr. The transformations (`autoscale`, `dynamic`, `xmap`) walk
that with an `Interpreter`. The engine flattens it to a `Graph`, with calls inlined and repeats merged:

>>> import jax.numpy as jnp
>>> from outsize.ir.graph import flatten
>>> from outsize.ir.tracing import trace
>>> flatten(trace(lambda x: jnp.sin(x) * jnp.sin(x), jnp.ones(3)).jaxpr)
%0: float32[3] = sin(in0)
%1: float32[3] = mul(%0, %0)
return %1

`compat` holds every difference between the supported versions of JAX.
"""
