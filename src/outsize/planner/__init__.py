"""From a graph to a plan: which values are stored, which nodes share a pass, and how large the tiles are.

`pipeline` runs the stages, and is the place to start reading. The planner opens no file, and knows primitives
only through their tiling rules. Standardising a file takes one pass for the statistics and one for the
result:

>>> import jax, outsize as oz
>>> x = jax.ShapeDtypeStruct((10**8, 100), "float32")
>>> plan = oz.jit(lambda x: (x - x.mean(0)) / x.std(0), budget="1GiB").explain(x)
>>> [[node.name for node in step.nodes] for step in plan.passes]
[['reduce_sum', 'deviations'], ['result']]

The logger ``outsize`` gives the reason for each choice, at the level ``DEBUG``.
"""
