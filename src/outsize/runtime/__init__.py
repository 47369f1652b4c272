"""Running a plan.

The `executor` walks the steps, and keeps where it is as plain `state`. It is composed with two things:

- a `backend`, which runs the tiles of a pass and the tasks of a stage: on threads, or on `dask` workers;
- a checkpointer, which is told whenever that state is whole: the default does nothing, and `checkpoint`
  saves it.

So ``oz.jit(f, cluster=client, resume=folder)`` comes to this, where each part knows nothing of the other:

    Executor(plan, scratch, DaskBackend(client), FolderCheckpointer(folder), monitors)(inputs, sinks)

For one tile, `tile_loop` finds its boxes in the `grid`, gets them from a `tile_reader`, calls one of the
`kernels`, and writes or combines what that gives.
"""
