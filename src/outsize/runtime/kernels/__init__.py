"""Kernels: what a pass calls for each tile.

By default that is an XLA executable, compiled from the tiling rules of the pass's nodes. A file here may
offer something else with ``@kernel_builder``, as `blas` does, and the first offer is taken. `copying`
is the smallest example: for a pass that only copies, it hands each tile straight on, and nothing is compiled.
"""

import weakref

from outsize.planner.plan import Pass
from outsize.plugins import import_modules
from outsize.runtime.kernels.base import KERNEL_BUILDERS, KernelSet
from outsize.runtime.kernels.xla import xla_kernels

import_modules(__name__)
_by_pass: weakref.WeakKeyDictionary[Pass, KernelSet] = weakref.WeakKeyDictionary()


def kernels_of(step: Pass) -> KernelSet:
    if step not in _by_pass:
        offers = (build(step) for build in KERNEL_BUILDERS)
        _by_pass[step] = next((kernels for kernels in offers if kernels), None) or xla_kernels(step)
    return _by_pass[step]


def measure(step: Pass) -> int:
    """Return the temporary bytes of a pass's kernel for a full tile."""
    return kernels_of(step)[step.tiles.tile].temporary_bytes
