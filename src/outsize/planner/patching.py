"""Loops that change parts of a large carry in place.

For ``a.at[rows].add(u)``, the body gives ``a`` as it was, and two further results: the new parts, and the
corner of each. The executor puts them in once the body has ended, so all that the body reads of ``a`` is old.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.evaluation import add_function
from outsize.ir.graph import Builder, Graph, Node, Value, rebuild
from outsize.machine import Machine
from outsize.rewrites.accesses import Windows, windows_of, with_sparse_sums
from outsize.rewrites.windows import as_dynamic_update
from outsize.tiling.indexing import applies_function, others

_RUNS_PER_DISPATCH = 20  # that are changed in a file in the time of one call of a kernel
_FEW_RUNS = 64


def patch_in_place(
    body: Graph, carries: dict[int, Value], machine: Machine
) -> tuple[Graph, list[tuple[int, str]]]:
    """Return a body that gives patches for those of ``carries`` that it only updates, and a list of them."""
    if not carries:
        return body, []
    sparse = with_sparse_sums(body, min(value.nbytes for value in carries.values()) - 1)
    # One window of many runs is better copied as a box.
    graph = rebuild(sparse, replace=lambda n: as_dynamic_update(n) if _is_one_box(n, machine) else None)
    builder, outputs, patched = Builder(), list(graph.outputs), []
    builder.nodes, builder.constants = list(graph.nodes), dict(graph.constants)
    for i, old in carries.items():
        for windows in _updates(old, outputs[i], machine):
            node = windows.node
            outputs[i] = old
            outputs += add_function(builder, functools.partial(_patch, windows), node.inputs, node.origin)
            patched.append((i, node.name))
    return (builder.finish(graph.inputs, outputs) if patched else body), patched


def is_patchable(old: Value, new: Value) -> bool:
    """Return True if one value is another with some updates."""
    while new is not old:
        if not ((windows := windows_of(new.node)) and windows.is_update):
            return False
        new = windows.node.inputs[0]
    return True


def _runs(windows: Windows) -> int:
    shape = windows.node.inputs[0].shape
    last = max((axis for axis, n in enumerate(windows.sizes) if n < shape[axis]), default=0)
    return windows.number * math.prod(windows.sizes[:last])


def _window_bytes(windows: Windows) -> int:
    return math.prod(windows.sizes) * windows.node.inputs[0].dtype.itemsize


def _is_one_box(node: Node, machine: Machine) -> bool:
    windows = windows_of(node)
    return windows is not None and (_runs(windows) > _FEW_RUNS or _window_bytes(windows) > machine.untiled)


def _updates(old: Value, new: Value, machine: Machine) -> list[Windows]:
    """Return the updates that lead from one value to another, if making them in place beats a copy."""
    chain, seconds = [], 0.0
    while new is not old:
        windows = windows_of(new.node)
        if not (windows and windows.is_update) or applies_function(windows.node):
            return []
        if not windows.is_slice:
            if _window_bytes(windows) > machine.buffer // 2:
                return []
            size = windows.number * _window_bytes(windows)
            seconds += machine.seconds(read=size, written=size)
            seconds += machine.rates.dispatch * _runs(windows) / _RUNS_PER_DISPATCH
        chain.append(windows)
        new = windows.node.inputs[0]
    copying = machine.seconds(read=old.nbytes, written=old.nbytes)
    return (
        chain[::-1] if seconds < copying + 4 * machine.rates.dispatch * old.nbytes / machine.working else []
    )


def _patch(windows: Windows, *operands: Array) -> tuple[Array, Array]:
    """Return the part and the corner of a slice, or a scatter's stacked, with -1 for those that it drops."""
    starts, valid = windows.starts(windows.index_arrays(list(operands)))
    if windows.is_slice:
        return operands[1], jnp.stack(list(starts.values()))
    numbers, values = windows.node.params["dimension_numbers"], operands[2]
    for axis, position in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims):
        starts[axis] = lax.broadcasted_iota(int, valid.shape, position)
    corners = [jnp.where(valid, starts.get(axis, 0), -1).ravel() for axis in range(len(windows.sizes))]
    order = [*others(values.ndim, numbers.update_window_dims), *numbers.update_window_dims]
    return values.transpose(order).reshape(windows.number, *windows.sizes), jnp.stack(corners, -1)
