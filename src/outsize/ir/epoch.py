"""A number that is part of the key of every cache of traces.

`import outsize` creates it at once: doing so changes those keys, and is not safe beside other threads' calls.
"""

import jax
import jax.extend  # which adds to those keys too

epoch = jax.make_user_context(0)
