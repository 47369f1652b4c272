"""Runs that save their state as they go, and continue from it after being killed.

With ``oz.jit(f, resume="state")``, the `checkpointer` hears from the executor after every tile, task and
step. Every few seconds the `serializer` turns the executor's frames into JSON and files, which the
`directory` swaps in at one stroke. `fingerprints` tell whether a saved state belongs to the call that finds
it.
"""
