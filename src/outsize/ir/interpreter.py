"""The base of every transformation that walks a jaxpr with a table of rules."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive

from outsize.ir import compat
from outsize.ir.control_flow import CONTROL_FLOW

Rule = Callable[..., Any]


def source_line(eqn: JaxprEqn) -> str:
    """Where in the user's code ``eqn`` was written, as ``file:line:column (function)``.

    >>> from outsize.extend import trace
    >>> def double(x):
    ...     return x + x
    >>> source_line(trace(double, 1.0).jaxpr.eqns[0]).endswith("(double)")
    True
    """
    return source_info_util.summarize(eqn.source_info)


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply the primitive of ``eqn`` to other operands, with some parameters changed.

    >>> from outsize.extend import trace
    >>> (cube,) = trace(lambda x: x**3, 1.0).jaxpr.eqns
    >>> float(bind(cube, [2.0])[0]), float(bind(cube, [2.0], y=4)[0])
    (8.0, 16.0)
    """
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


class Interpreter:
    """Evaluates a jaxpr. Each subclass has a table of rules of its own.

    Calls are inlined: ``jit``, ``checkpoint``, ``custom_jvp`` and ``custom_vjp``. So a custom derivative
    applies to a ``grad`` inside the transformed function, and not to one around it. To keep such a call
    whole, give it a rule that calls `bind`. Override `default` to carry values of a type of your own.

    >>> from outsize.extend import trace
    >>> class MaxPlus(Interpreter):
    ...     pass
    >>> @MaxPlus.rule("mul")
    ... def add_instead(interpreter, eqn, x, y):
    ...     return x + y
    >>> MaxPlus().run(trace(lambda x, y: x * y, 0.0, 0.0).jaxpr, 3.0, 4.0)
    [7.0]
    """

    rules: ClassVar[dict[str, Rule]] = {}

    def __init_subclass__(cls) -> None:
        cls.rules = dict(cls.rules)

    @classmethod
    def rule(cls, *primitives: Primitive | str) -> Callable[[Rule], Rule]:
        """Register ``rule(interpreter, eqn, *operands)`` for primitives, or their names.

        A rule returns what the primitive does: one value, or a sequence if it has several results.
        """

        def register(rule: Rule) -> Rule:
            cls.rules.update({getattr(p, "name", p): rule for p in primitives})
            return rule

        return register

    def run(self, jaxpr: Any, *args: Any) -> list[Any]:
        """Evaluate a jaxpr on flat arguments."""
        jaxpr = compat.closed(jaxpr)
        values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            with source_info_util.user_context(eqn.source_info.traceback):
                values.update(zip(eqn.outvars, self.apply(eqn, [read(a) for a in eqn.invars]), strict=True))
        return [read(atom) for atom in jaxpr.jaxpr.outvars]

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """The results of one equation: by its rule, by entering a call, or by `default`."""
        name = eqn.primitive.name
        if name in self.rules:
            results = self.rules[name](self, eqn, *operands)
            return list(results) if eqn.primitive.multiple_results else [results]
        if name in compat.CALLS:
            return self.run(compat.call_body(eqn), *operands)
        return self.default(eqn, operands)

    def default(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """The results of an equation that has no rule. Rules reach into the bodies of loops and branches."""
        if eqn.primitive.name in CONTROL_FLOW:
            return CONTROL_FLOW[eqn.primitive.name](self.run, eqn, operands)
        return bind(eqn, operands)
