"""Says why a function was traced again, when ``jax_explain_cache_misses`` is on."""

import logging
from typing import Any

from jax.extend.linear_util import WrappedFun

from outsize.ir.arguments import describe_call, static_values
from outsize.ir.functions import steps_of

logger = logging.getLogger("outsize")


def explain_miss(wrapped: WrappedFun, is_new: bool, cache: dict[Any, Any], key: Any, seconds: float) -> None:
    """Log how ``key`` differs from the nearest one in ``cache``; the hook of ``linear_util.cache``."""
    now = _facts(wrapped.f, key)
    differences = [_differences(_facts(wrapped.f, earlier), now) for earlier in cache]
    nearest = min(differences, key=len, default=["it has no earlier trace in the cache"])
    source = describe_call(wrapped.f, (), (), {}).func_src_info
    reasons = nearest or ["JAX's configuration or context (precision, mesh, named axes) changed"]
    logger.warning("TRACING CACHE MISS for %s: %s", source, "; ".join(reasons))


def _facts(f: Any, key: Any) -> dict[str, str]:
    transforms, _, _, (in_tree, avals), _ = key
    steps = steps_of(transforms)
    names = describe_call(f, steps, *in_tree.unflatten(avals)).safe_arg_names(len(avals))
    facts = {name: repr(value) for name, value in static_values(f, steps).items()}
    for name, aval in zip(names, avals):
        facts[f"argument {name}"] = aval.str_short() + " (weakly typed)" * getattr(aval, "weak_type", False)
    return facts | {"the structure of the arguments": str(in_tree)}


def _differences(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [
        f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
