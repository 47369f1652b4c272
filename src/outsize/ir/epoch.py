"""Settings that are part of the key of every cache of traces.

`import outsize` creates them at once: doing so changes those keys, which is not safe beside other threads.
"""

import jax
import jax.extend  # which adds to those keys too

epoch = jax.make_user_context(0)
# Off while `oz.jit` traces a function that mixes memory spaces, so that fused regions pin no results.
pins_results = jax.make_user_context(True)
