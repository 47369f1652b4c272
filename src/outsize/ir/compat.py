"""Every difference between the supported versions of JAX."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.extend.mlir.dialects.func import FuncOp
from jax.interpreters import mlir

T = TypeVar("T")

# On the CPU, a large maximum or minimum may pass over a NaN.
REDUCTIONS_DROP_NAN = jax.__version_info__ < (0, 12)
# On the CPU, a small product with the algorithm BF16_BF16_F32 does not compile.
SMALL_DOTS_LACK_BF16 = jax.__version_info__ < (0, 12)

FUSED_CALL = "outsize_fused_call"
# Primitives that only call a jaxpr.
CALLS = frozenset({
    "call", "closed_call", "composite", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call",
    "eval_jaxpr", "jit", "remat2", FUSED_CALL,
})  # fmt: skip


def compiler_options() -> dict[str, str]:
    """Those for a kernel. Before 0.11, the CPU compiler drops an `optimization_barrier` before it fuses."""
    drops_barriers = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if drops_barriers else {}


def call_body(eqn: JaxprEqn) -> ClosedJaxpr:
    """Return the jaxpr that one of `CALLS` runs. The name of its parameter changes between versions."""
    return next(eqn.params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in eqn.params)


def closed(jaxpr: Any) -> ClosedJaxpr:
    """``jaxpr`` with its constants attached; before 0.12 an open jaxpr is of another class."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def lacks_constants(jaxpr: Any) -> bool:
    """Return True for an open jaxpr whose constants are kept elsewhere, so that it cannot be `closed`."""
    return not isinstance(jaxpr, ClosedJaxpr) and bool(jaxpr.constvars)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def lower_to_function(module: mlir.ModuleContext, name: str, jaxpr: ClosedJaxpr) -> FuncOp:
    """Add a jaxpr that has no effects to a module, as a function. Newer versions ask for more types."""
    types = {"in_avals": jaxpr.in_avals}
    if "out_avals" in inspect.signature(mlir.lower_jaxpr_to_fun).parameters:
        types["out_avals"] = jaxpr.out_avals
    return mlir.lower_jaxpr_to_fun(module, name, jaxpr, (), num_const_args=0, **types)


def dce_rule(rule: Callable[[list[bool], JaxprEqn], T]) -> Callable[..., T]:
    """Adapt ``rule(used_outputs, eqn)``. Newer versions pass which operands are live between the two."""
    return lambda used_outputs, *rest: rule(used_outputs, rest[-1])


def lowered(traced: Any) -> ClosedJaxpr:
    """The jaxpr of ``jax.jit(f).trace(...)``, with high-level primitives expanded."""
    return traced.lojax.jaxpr if traced.jaxpr.is_high else traced.jaxpr


def mapped_axes(eqn: JaxprEqn) -> int:
    """Count the leading axes that ``vmap`` is known to have given to a callback.

    The equation's parameters do not say, but its traceback shows each batching rule that made it. A traceback
    that was kept from before the batching shows none, so the count may be too low, and is never too high.
    """
    if (traceback := eqn.source_info.traceback) is None:
        return 0
    names = [frame.function_name for frame in traceback.frames]
    in_this_trace = itertools.takewhile(lambda name: not name.startswith("trace_to_jaxpr"), names)
    return list(in_this_trace).count("ffi_batching_rule")
