"""A scan's body in three stages, so that the work on large arrays is done for many steps at once.

In ``w = update(w, x[randint(key)])``, the *early* stage is a scan that gives the indices of many steps. The
*batched* stage gathers all their rows, under ``vmap``. The *late* stage is a scan over those rows, and holds
nothing large. A large carry that is read and updated only by rows is a *table*: the late stage works on a
copy of just the rows that its steps touch.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from outsize.ir.control_flow import loop_signature
from outsize.ir.evaluation import apply, between, dependents, evaluate
from outsize.ir.graph import Graph, Node, Value, bodies, flatten
from outsize.ir.primitives import ELEMENTWISE
from outsize.rewrites.accesses import Windows, windows_of, with_sparse_sums
from outsize.rewrites.registry import Declined, RewriteContext
from outsize.tiling.indexing import SCATTERS

RowsKey = tuple[Value, int, int]  # is equal for accesses to the same rows

# A tile of these needs about a tile of each operand, or adds to a total.
STREAMING = ELEMENTWISE | frozenset(
    """
    argmax argmin bitcast_convert_type broadcast_in_dim concatenate conv_general_dilated dot_general iota pad
    random_bits random_fold_in random_seed random_split random_unwrap random_wrap reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum reduce_window_max reduce_window_min reduce_window_sum reshape
    rev slice split squeeze stack tile transpose unstack
    """.split()  # noqa: SIM905
)
_BATCHED = STREAMING | {*SCATTERS, "cummax", "cummin", "cumprod", "cumsum", "dynamic_slice", "fft", "gather"}
_BATCHED |= {"dynamic_update_slice", "scan", "sort", "top_k", "while"}
_MANY_STEPS = 256


def _can_batch(node: Node) -> bool:
    """Return True if ``vmap`` keeps a node's results. With any but the default keys it draws others."""
    keys = {
        v.dtype.name for v in (*node.inputs, *node.outputs) if jnp.issubdtype(v.dtype, jax.dtypes.prng_key)
    }
    inner = (n for body in bodies(node) if node.name in ("scan", "while") for n in flatten(body).nodes)
    return node.name in _BATCHED and keys <= {"key<fry>"} and all(map(_can_batch, inner))


def _distinct(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))


@dataclass(frozen=True)
class StagedBody:
    """The values of a body, by the stage that gives them."""

    body: Graph
    rows: list[Value]  # of the arrays that are scanned over
    updates: dict[Value, Value]  # the next value of each carry that changes
    results: list[Value]  # those that are stacked
    varying: set[Value]
    batched: set[Value]
    late: set[Value]
    tables: dict[Value, list[Windows]]
    reverse: bool

    def nodes(self, stage: set[Value]) -> list[Node]:
        return [node for node in self.body.nodes if not stage.isdisjoint(node.outputs)]

    @functools.cached_property
    def late_inputs(self) -> list[Value]:
        """What the late stage takes from the others at each step."""
        used = [value for node in self.nodes(self.late) for value in node.inputs]
        used += [new for old, new in self.updates.items() if old in self.late]
        return _distinct(value for value in used if value in self.varying and value not in self.late)

    @functools.cached_property
    def early_results(self) -> list[Value]:
        used = [value for node in self.nodes(self.batched) for value in node.inputs] + self.late_inputs
        used = [value for value in used if value in self.varying] + self.results
        return _distinct(v for v in used if not (v in self.batched or v in self.late or v in self.rows))

    def touched(self, table: Value) -> dict[RowsKey, Windows]:
        """Return one access to a table for each set of rows."""
        return {_place(windows): windows for windows in self.tables[table]}

    def run(
        self, fixed: dict[Value, Array], carry: dict[Value, Array], stacks: dict[Value, Array], length: int
    ) -> tuple[dict[Value, Array], list[Array]]:
        """Return the carry and the stacked results after ``length`` steps, whose rows are in ``stacks``."""
        early = {old: x for old, x in carry.items() if old not in self.late}
        early, made = self._scan(fixed, early, stacks, self.early_results, length)
        stacks = stacks | made
        wanted = _distinct(value for value in (*self.late_inputs, *self.results) if value in self.batched)
        stacks |= zip(
            wanted,
            _mapped(lambda row: evaluate(self.body, fixed | row, wanted, self._batchable), stacks, length),
        )

        late, kept = {old: x for old, x in carry.items() if old in self.late}, {}
        slots: dict[Node, Array] = {}
        for table in self.tables:
            kept[table], found = self._touched_rows(table, fixed, stacks, length)
            late[table] = carry[table].at[kept[table]].get(mode="clip", wrap_negative_indices=False)
            slots |= {windows.node: found[_place(windows)] for windows in self.tables[table]}
        wanted = _distinct(value for value in self.results if value in self.late)
        late, made = self._scan(fixed, late, stacks, wanted, length, slots)
        for table, rows in kept.items():
            late[table] = carry[table].at[rows].set(late[table], mode="drop", wrap_negative_indices=False)
        return early | late, [(stacks | made)[value] for value in self.results]

    def _batchable(self, node: Node, operands: list[Array]) -> list[Array]:
        """Apply a node. Under ``vmap`` a dynamic slice would index every axis, and so each element."""
        windows = (
            windows_of(node) if node.name == "dynamic_slice" and node.inputs[0] not in self.varying else None
        )
        cut = tuple(a for a, n in enumerate(windows.sizes) if n < operands[0].shape[a]) if windows else ()
        if not (windows and cut and node.outputs[0] in self.varying):
            return apply(node, operands)
        numbers = lax.GatherDimensionNumbers(windows.axes, (), cut)
        starts = jnp.stack([operands[1 + axis] for axis in cut])
        return [lax.gather(operands[0], starts, numbers, windows.sizes, mode=lax.GatherScatterMode.CLIP)]

    def _touched_rows(
        self, table: Value, fixed: dict[Value, Array], stacks: dict[Value, Array], length: int
    ) -> tuple[Array, dict[RowsKey, Array]]:
        """Return the distinct rows, sorted and padded with the length, and each window's place in them."""
        accesses = self.touched(table)

        def starts(row: dict[Value, Array]) -> list[Array]:
            return [w.starts(evaluate(self.body, fixed | row, w.indices))[0][0] for w in accesses.values()]

        firsts = _mapped(starts, stacks, length)
        parts = [(x[..., None] + jnp.arange(w.sizes[0])).ravel() for x, w in zip(firsts, accesses.values())]
        rows = jnp.sort(jnp.concatenate(parts))
        rows = jnp.sort(jnp.where(jnp.diff(rows, prepend=-1) == 0, table.shape[0], rows))
        return rows, {place: jnp.searchsorted(rows, x) for place, x in zip(accesses, firsts)}

    def _scan(
        self,
        fixed: dict[Value, Array],
        carry: dict[Value, Array],
        stacks: dict[Value, Array],
        wanted: list[Value],
        length: int,
        slots: Mapping[Node, Array] = {},
    ) -> tuple[dict[Value, Array], dict[Value, Array]]:
        accesses = {windows.node: windows for group in self.tables.values() for windows in group}
        outputs = [*map(self.updates.__getitem__, carry), *wanted]
        used = between(self.body, {*fixed, *stacks}, outputs)[1]
        stacks = {value: x for value, x in stacks.items() if value in used}

        def step(old: list[Array], xs: list[list[Array]]) -> tuple[list[Array], list[Array]]:
            given, places = fixed | dict(zip([*carry, *stacks], old + xs[0])), dict(zip(slots, xs[1]))

            def run(node: Node, operands: list[Array]) -> list[Array]:
                return (
                    accesses[node].moved(operands, places[node]) if node in places else apply(node, operands)
                )

            results = evaluate(self.body, given, outputs, run)
            return results[: len(carry)], results[len(carry) :]

        xs = [list(stacks.values()), list(slots.values())]
        end, made = lax.scan(step, list(carry.values()), xs, length, self.reverse)
        return dict(zip(carry, end)), dict(zip(wanted, made))


def _place(windows: Windows) -> RowsKey:
    return windows.indices[0], windows.axes.index(0), windows.sizes[0]


def _mapped(
    function: Callable[[dict[Value, Array]], list[Array]], stacks: dict[Value, Array], length: int
) -> list[Array]:
    return jax.vmap(lambda *row: function(dict(zip(stacks, row[1:]))))(jnp.arange(length), *stacks.values())


def in_stages(node: Node, context: RewriteContext) -> StagedBody | Declined:
    """Split a scan's body, unless work on a large array has to wait for the previous step."""
    loop = loop_signature(node.name, node.params)
    body = with_sparse_sums(flatten(loop.body), context.machine.large)
    _, _, carries, rows = loop.split(body.inputs)
    updates = {old: new for old, new in zip(carries, body.outputs) if old is not new}
    varying = dependents(body, [*updates, *rows])
    used = {value for inner in body.nodes if not varying.isdisjoint(inner.outputs) for value in inner.inputs}
    large = {value for value in used.union(body.outputs, updates) if context.is_large(value.nbytes)}
    large -= {old for old in carries if old not in updates and old not in used}
    heavy = dependents(body, large) & varying
    sequential = [
        v for n in body.nodes if not (heavy.isdisjoint(n.outputs) or _can_batch(n)) for v in n.outputs
    ]
    late = dependents(
        body, [*sequential, *(old for old, new in updates.items() if {old, new} & (heavy | large))]
    )
    while more := [old for old, new in updates.items() if new in late and old not in late]:
        late = dependents(body, [*late, *more])

    batched = heavy - late
    for inner in reversed(body.nodes):  # long operands, such as random weights, are made where they are used
        for value in inner.inputs if not batched.isdisjoint(inner.outputs) else ():
            is_made = (
                value in varying and value.node and value.node.name in STREAMING and _can_batch(value.node)
            )
            if is_made and value.nbytes > context.machine.small // _MANY_STEPS:
                batched.add(value)

    tables, versions = {}, set()
    for table in filter(large.__contains__, updates):
        if not (found := _row_accesses(body, table, updates[table], late)):
            return Declined(f"its carry {table} is not used only by rows that are known beforehand")
        tables[table] = found
        versions |= {table, *(windows.node.outputs[0] for windows in found if windows.is_update)}
    stages = StagedBody(
        body, rows, updates, body.outputs[loop.carried :], varying, batched, late, tables,
        node.params["reverse"],
    )  # fmt: skip
    waiting = {value for inner in stages.nodes(late) for value in (*inner.inputs, *inner.outputs)}
    if (waiting | set(updates.values())) & large - versions or (large - varying) & set(stages.results):
        return Declined("its work on large arrays depends on earlier steps")
    return stages


def _row_accesses(body: Graph, table: Value, last: Value, late: set[Value]) -> list[Windows] | None:
    """Return every use of a carry and of its updated versions, if each is of rows that are not ``late``."""
    versions, accesses = {table}, []
    for node in body.nodes:
        if versions.isdisjoint(node.inputs):
            continue
        windows = windows_of(node)
        if not (windows and 0 in windows.axes and versions.isdisjoint(node.inputs[1:])):
            return None
        if not late.isdisjoint(windows.indices):
            return None
        accesses.append(windows)
        versions.update(node.outputs * windows.is_update)
    return accesses if [value for value in body.outputs if value in versions] == [last] else None


def row_bytes(windows: Windows) -> int:
    """Return the size of the whole rows that some windows lie in."""
    array = windows.node.inputs[0]
    return windows.number * windows.sizes[0] * (math.prod(array.shape[1:]) * array.dtype.itemsize + 4)
