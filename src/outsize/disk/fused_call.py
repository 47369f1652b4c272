"""A call that XLA is told to fuse: on CUDA, the custom call ``fused``. Anywhere else it is an ordinary call.

Its derivatives and its batched form are such calls too. The memory space of each result is that of the
body's result, so these rules know nothing of spaces.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval

from outsize.errors import UnsupportedError
from outsize.ir import compat
from outsize.ir.spaces import WithoutTransfers, unpinned
from outsize.ir.staging import expanded, trace_flat
from outsize.tiling.elementwise import BOUNDARY

fused_call_p = Primitive(compat.FUSED_CALL)
fused_call_p.multiple_results = True


def fused_call(f: Callable[..., Sequence[jax.Array]], *operands: jax.Array) -> list[jax.Array]:
    """Return ``f(*operands)`` as one such call. ``f`` closes over no traced value."""
    jaxpr = expanded(trace_flat(f, [jax.typeof(x) for x in operands]))
    if jaxpr.effects:
        raise UnsupportedError(
            "A fused region with custom_call=True cannot have effects, such as printing, a collective or "
            "writing to a reference. Move them out of the region."
        )
    used_results = [True] * len(jaxpr.out_avals)
    body, used_constants, used = partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, used_results)
    body = body.replace(constvars=[], invars=[*body.constvars, *body.invars])
    return fused_call_p.bind(
        *compress(jaxpr.consts, used_constants), *compress(operands, used), jaxpr=compat.closed(body)
    )


def _evaluate(*operands: jax.Array, jaxpr: ClosedJaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _merged(is_chosen: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    sides = iter(others), iter(chosen)
    return [next(sides[flag]) for flag in is_chosen]


def _partial(jaxpr: ClosedJaxpr, is_free: Sequence[bool], fixed: Sequence[jax.Array]) -> Callable[..., Any]:
    """Return the body as a function of some of its operands."""
    return lambda *free: _evaluate(*_merged(is_free, free, fixed), jaxpr=jaxpr)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, jaxpr: ClosedJaxpr
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    """The tangents come from a second call, so that a backward pass keeps only the operands."""
    varies, count = [not isinstance(tangent, ad.Zero) for tangent in tangents], len(primals)
    is_float = [aval.to_tangent_aval().dtype != jax.dtypes.float0 for aval in jaxpr.out_avals]

    def push_forward(*operands: jax.Array) -> list[jax.Array]:
        fixed = [x for x, is_free in zip(operands, varies) if not is_free]
        pushed = jax.jvp(_partial(jaxpr, varies, fixed), tuple(compress(operands, varies)), operands[count:])
        return list(compress(pushed[1], is_float))

    given = [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]
    pushed = fused_call(push_forward, *primals, *given) if any(is_float) else []
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval, kept in zip(jaxpr.out_avals, is_float) if not kept]
    return fused_call_p.bind(*primals, jaxpr=jaxpr), _merged(is_float, pushed, zeros)


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *operands: Any, jaxpr: ClosedJaxpr
) -> list[jax.Array | None]:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    is_given = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    known = [x for x in operands if not ad.is_undefined_primal(x)]

    def pull_back(*values: jax.Array) -> Sequence[jax.Array]:
        body = _partial(jaxpr, is_linear, values[: len(known)])
        transposed = jax.linear_transpose(
            lambda *linear: tuple(compress(body(*linear), is_given)), *compress(jaxpr.in_avals, is_linear)
        )
        return transposed(values[len(known) :])

    if not any(is_given):
        return [None] * len(operands)
    pulled = fused_call(pull_back, *known, *(x for x in cotangents if not isinstance(x, ad.Zero)))
    return _merged(is_linear, pulled, [None] * len(known))


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, jaxpr: ClosedJaxpr
) -> tuple[list[jax.Array], list[int | None]]:
    if all(dim is None for dim in dims):
        return fused_call_p.bind(*operands, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    mapped = jax.vmap(jaxpr_as_fun(jaxpr), tuple(dims), axis_name=axis.name, spmd_axis_name=axis.spmd_name)
    return fused_call(mapped, *operands), [0] * len(jaxpr.out_avals)


def _prune(used_results: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used_results):
        return [False] * len(eqn.invars), None
    body: Jaxpr
    body, used = partial_eval.dce_jaxpr(eqn.params["jaxpr"].jaxpr, used_results)
    return used, eqn.replace(
        invars=list(compress(eqn.invars, used)),
        outvars=list(compress(eqn.outvars, used_results)),
        params={"jaxpr": compat.closed(body)},
    )


class _KernelBody(WithoutTransfers):
    """The kernel reads and writes each array where it is, so its body has only the arithmetic."""


_KernelBody.rule(BOUNDARY)(lambda interpreter, eqn, x: x)


def _lower_for_cuda(
    context: mlir.LoweringRuleContext, *operands: ir.Value, jaxpr: ClosedJaxpr
) -> Sequence[ir.Value]:
    avals: list[ShapedArray] = list(map(unpinned, jaxpr.in_avals))
    body = trace_flat(functools.partial(_KernelBody().run, jaxpr), avals)
    function = compat.lower_to_function(context.module_context, "fused", body)
    call = stablehlo.CustomCallOp(
        function.type.results,
        operands,
        ir.StringAttr.get("fused"),
        called_computations=ir.ArrayAttr.get([ir.FlatSymbolRefAttr.get(function.name.value)]),
    )
    spaces = [ir.StringAttr.get(str(aval.memory_space)) for aval in jaxpr.out_avals]
    call.attributes["mhlo.backend_config"] = ir.DictAttr.get(
        {
            "MUST_FUSE": ir.BoolAttr.get(True),
            "inlineable": ir.BoolAttr.get(False),
            "out_spaces": ir.ArrayAttr.get(spaces),
        }
    )
    return call.results


fused_call_p.def_impl(_evaluate)
fused_call_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
ad.primitive_jvps[fused_call_p] = _jvp
ad.primitive_transposes[fused_call_p] = _transpose
batching.fancy_primitive_batchers[fused_call_p] = _batch
partial_eval.dce_rules[fused_call_p] = compat.dce_rule(_prune)
mlir.register_lowering(fused_call_p, mlir.lower_fun(_evaluate))
mlir.register_lowering(fused_call_p, _lower_for_cuda, platform="cuda")
