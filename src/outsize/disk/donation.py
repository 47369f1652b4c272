"""Updates in place of the `DiskArray`s that a call is donated.

Only a scratch file is ever changed. Its old contents stay what they were for whoever still needs them, such
as a lazy array: the parts that are overwritten are saved, and put back into a copy on demand.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from outsize.caching import Recent
from outsize.disk.array import DiskArray
from outsize.disk.calls import BoundCall
from outsize.disk.values import LazyValue
from outsize.engine.executable import Executable, Patching
from outsize.engine.options import CallOptions
from outsize.engine.outputs import Destination
from outsize.engine.placement import MemorySpace
from outsize.machine import Machine
from outsize.planner.plan import Plan
from outsize.runtime import arrays
from outsize.runtime.carries import Patch
from outsize.runtime.monitors import Monitor
from outsize.storage import Scratch, ScratchArray

_MOST_VARIANTS = 8
_patching: weakref.WeakKeyDictionary[Executable, Recent[list[Patching]]] = weakref.WeakKeyDictionary()


class _Undo(NamedTuple):
    """The step that gives an array's contents from before an update."""

    newer: LazyValue
    patches: Sequence[Patch]
    scratch: Scratch
    nbytes: int  # that it may hold

    def store(self, result: LazyValue) -> None:
        source = self.newer.stored()
        arrays.copy(source, copy := self.scratch.create(source.shape, source.dtype), self.nbytes)
        for patch in self.patches:
            patch.apply(copy, self.nbytes)
        result.settle(copy)


def _own_file(array: DiskArray) -> ScratchArray | None:
    """Return the file of an array, if it may be changed."""
    contents, source = array._current, array._current.source
    if not isinstance(source, ScratchArray) or source.is_exposed or source.placement.chunks:
        return None
    # A chain of saved parts would grow without end while the user holds the first array.
    predecessor = contents.predecessor and contents.predecessor()
    return source if source.dtype == array.dtype and not (predecessor and predecessor.step) else None


class DonatingCall(NamedTuple):
    """A call that patches some of its arguments, in place of writing them anew as results."""

    call: BoundCall  # of the patching program
    patching: Patching
    donated: dict[int, DiskArray]  # by position among the arguments

    def explain(self, options: CallOptions) -> Plan:
        return self.call.explain(options)

    def run(
        self, options: CallOptions, watch: Callable[[Plan], Monitor] | None = None
    ) -> list[jax.Array | np.ndarray]:
        results = self.call.run(options, watch)
        count = len(results) - 2 * len(self.patching.patches)
        stored = [
            x._stored() if isinstance(x, DiskArray) else arrays.as_stored(x, x.dtype) for x in results[count:]
        ]
        patches = [
            (j, Patch(name, *stored[2 * i : 2 * i + 2])) for i, (j, name) in enumerate(self.patching.patches)
        ]
        del results[count:]
        for position, i in sorted(self.patching.operands.items()):
            own = [patch for j, patch in patches if j == position]
            results.insert(position, _updated(self.donated[i], own, options))  # type: ignore[arg-type]
        return results


def _updated(array: DiskArray, patches: Sequence[Patch], options: CallOptions) -> DiskArray:
    old, file, nbytes = array._current, _own_file(array), Machine(options.budget).buffer
    assert file
    inverses = [patch.inverse(file, options.scratch, nbytes) for patch in patches]
    new = LazyValue(old.aval.update(weak_type=False), file)
    new.predecessor = weakref.ref(old)
    old.step, old.source = _Undo(new, inverses, options.scratch, nbytes), None
    file.revision += 1
    for patch in patches:
        patch.apply(file, nbytes)
    return DiskArray._of(new)


def donating(call: BoundCall, donated: Sequence[DiskArray], options: CallOptions) -> BoundCall | DonatingCall:
    """Return a call that updates those of the ``donated`` arguments in place that it can."""
    positions = {
        id(x._current.source if isinstance(x, DiskArray) else x): i for i, x in enumerate(call.arguments)
    }
    own = {positions[id(file)]: x for x in donated if (file := _own_file(x)) and id(file) in positions}
    if not own or options.resume is not None or options.cluster is not None:
        return call
    key: Hashable = frozenset(own), options.budget

    def find() -> list[Patching]:
        with jax.core.eval_context():
            return list(filter(None, [call.executable.patching(own, Machine(options.budget))]))

    for patching in _patching.setdefault(call.executable, Recent(_MOST_VARIANTS)).get(key, find):
        asked = call.request.asked
        has_files = any(isinstance(target, Destination) for target in asked)
        if not has_files and all(asked[j] in (None, MemorySpace.DISK) for j in patching.operands):
            others = [target for j, target in enumerate(asked) if j not in patching.operands]
            request = call.request._replace(asked=[*others, *[None] * 2 * len(patching.patches)])
            return DonatingCall(BoundCall(patching.executable, call.arguments, request), patching, own)
    return call
