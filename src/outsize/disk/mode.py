"""The mode in which plain JAX takes `DiskArray`s: a trace that stands in for the evaluation trace."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import Trace, Tracer
from jax.extend import source_info_util
from jax.extend.core import Primitive, find_top_trace, set_current_trace

from outsize.engine import settings
from outsize.engine.settings import Size
from outsize.errors import UnsupportedError

# Messages give the user's line, not one of this package.
source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)

with jax.core.eval_context():
    EVALUATION: Any = find_top_trace(())


class _DiskTrace(Trace):
    """Receives each operation after JAX has differentiated and batched it."""

    apply: Callable[[Primitive, Sequence[Any], dict[str, Any]], Any]  # `dispatch` sets this

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: Any, /) -> Any:
        with set_current_trace(EVALUATION):
            return self.apply(primitive, args, params)

    def stage_value(self, value: Any) -> Any:
        with set_current_trace(EVALUATION):
            return value if isinstance(value, Tracer) else EVALUATION.stage_value(value)

    def process_call(self, primitive: Primitive, f: Any, args: Sequence[Any], params: Any, /) -> Any:
        with set_current_trace(self):
            return f.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, f: Any, jvp: Any, args: Any, /, **_: Any) -> Any:
        return self.process_call(primitive, f, args, {})

    def process_custom_vjp_call(
        self, primitive: Any, f: Any, forward: Any, backward: Any, args: Any, /, **_: Any
    ) -> Any:
        return self.process_call(primitive, f, args, {})

    def process_shard_map(self, primitive: Primitive, f: Any, args: Sequence[Any], **params: Any) -> Any:
        if any(isinstance(arg, Tracer) for arg in args):
            raise UnsupportedError("shard_map cannot split a DiskArray. Call it inside oz.jit.")
        with set_current_trace(EVALUATION):
            return EVALUATION.process_shard_map(primitive, f, args, **params)

    def cur_qdd(self, x: Any) -> Any:
        return EVALUATION.cur_qdd(x)


class _Switch(threading.local):
    is_on = False


TRACE = _DiskTrace()
_switch = _Switch()


def is_staging() -> bool:
    """Whether a JAX transformation is tracing, so that operations are recorded rather than run."""
    return find_top_trace(()) not in (EVALUATION, TRACE, None)


def is_off() -> bool:
    """The current trace alone cannot tell: JAX puts the evaluation trace back while it starts another."""
    return not _switch.is_on and find_top_trace(()) is EVALUATION


def switched_on() -> contextlib.AbstractContextManager[None]:
    """A block in which operations take `DiskArray`s. A transformation that is tracing stays current."""
    return contextlib.nullcontext() if is_staging() else set_current_trace(TRACE)


def set_memory_budget(
    size: Size | None,
    *,
    scratch_dir: str | os.PathLike[str] | None = None,
    scratch_limit: Size | None = None,
    allow_tmpfs: bool = False,
) -> None:
    """Set the default budget and scratch space, and let plain JAX take `DiskArray`s in this thread.

    Sizes are bytes, or text such as ``"1GB"`` or ``"512 MiB"``. A size of None switches the mode off, and
    returns to the default of half the available memory. A scratch folder on tmpfs, where files take up
    memory, needs ``allow_tmpfs``.

    Other threads share the budget, but each makes this call itself to use plain JAX. A function that was
    compiled before it compiles once more. With x64 off, JAX wraps a NumPy int64 operand before Outsize sees
    it, as it does in memory; files and the arguments of `jit` are checked.

    >>> import jax.numpy as jnp, numpy as np, outsize as oz
    >>> oz.set_memory_budget("64MiB")
    >>> float(jnp.sum(oz.DiskArray.from_numpy(np.ones((4, 4)))))
    16.0
    >>> oz.set_memory_budget(None)
    """
    if is_staging():
        raise UnsupportedError(
            "set_memory_budget cannot be called while JAX is tracing a function. Call it beforehand."
        )
    settings.replace(settings.parse(size, scratch_dir, scratch_limit, allow_tmpfs))
    _switch.is_on = size is not None
    set_current_trace(TRACE if _switch.is_on else EVALUATION).__enter__()


@contextlib.contextmanager
def memory_budget(
    size: Size,
    *,
    scratch_dir: str | os.PathLike[str] | None = None,
    scratch_limit: Size | None = None,
    allow_tmpfs: bool = False,
) -> Iterator[None]:
    """`set_memory_budget` for one block. With no scratch option, the current scratch space stays.

    >>> import jax, numpy as np, outsize as oz
    >>> x = oz.DiskArray.from_numpy(np.ones((4, 4)))
    >>> with oz.memory_budget("64MiB"):
    ...     jax.grad(lambda x: (x**2).sum())(x)
    DiskArray(float32[4,4], 64 B, not computed yet)
    """
    chosen = settings.parse(settings.parse_size(size), scratch_dir, scratch_limit, allow_tmpfs)
    was_on, _switch.is_on = _switch.is_on, True
    try:
        with settings.using(chosen), switched_on():
            yield
    finally:
        _switch.is_on = was_on
