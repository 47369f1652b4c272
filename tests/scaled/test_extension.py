import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from outsize.errors import OutsizeError
from outsize.scaled import ScaledArray, as_scaled, autoscale, register_scaled_op
from outsize.scaled.interpreter import Scaler
from tests.scaled.support import E4M3, F16, error, meaning, normal

X = normal(3, 4)


@pytest.fixture(autouse=True)
def own_rules(monkeypatch):
    monkeypatch.setattr(Scaler, "rules", dict(Scaler.rules))


def test_a_rule_gets_scaled_floats_and_its_parameters():
    pick_p = Primitive("pick")
    pick_p.multiple_results = True
    pick_p.def_abstract_eval(lambda x, y, index, *, gain: [x, index])

    @register_scaled_op(pick_p)
    def pick(x, y, index, *, gain):
        assert (x.dtype, y.dtype, index.dtype) == (F16, F16, jnp.int32)
        return ScaledArray(x.data, x.scale * y.to_array() * gain), index + 1

    f = autoscale(lambda x: pick_p.bind(jnp.sin(x), 1e-20, 4, gain=3))
    got, index = f(as_scaled(X, F16))
    assert error(got, np.sin(X) * 3e-20) < 1e-3 and index == 5


def test_a_rule_has_the_derivative_of_its_primitive():
    register_scaled_op(lax.sin_p, lambda x, **_: x)
    x = as_scaled(X, F16)
    value, gradient = jax.value_and_grad(lambda a: autoscale(lambda x: jnp.sin(x + a).sum())(x).to_array())(
        0.0
    )
    assert error([value, gradient], [X.sum(), np.cos(X).sum()]) < 2e-3


def test_replacing_a_rule_is_explicit():
    register_scaled_op(lax.cos_p, lambda x, **_: jnp.zeros(x.shape))
    for primitive in (lax.cos_p, lax.dot_general_p):
        with pytest.raises(OutsizeError, match="override=True"):
            register_scaled_op(primitive, lambda x, **_: x)
    register_scaled_op(lax.cos_p, override=True)(lambda x, **_: x)
    x = as_scaled(X, E4M3)
    np.testing.assert_array_equal(meaning(autoscale(jnp.cos)(x)), meaning(x))


def test_mistakes():
    with pytest.raises(OutsizeError, match="takes a primitive"):
        register_scaled_op(jnp.sin)
    register_scaled_op(lax.sin_p, lambda x, **_: x.T)
    with pytest.raises(OutsizeError, match=r"test_extension.py.* sin returned \[\(4, 3\)\]"):
        autoscale(lambda x: jnp.sin(x))(as_scaled(X, F16))
