"""Random programs. Each operation picks its parameters for a shape and returns a function of one array.

Inputs are small integers, so that ties are common and most results are exact. An operation that
jumps (a comparison, an argmax) is applied only to values that are still exact.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

OPERATIONS = {}
MODES = ["clip", "fill", "promise_in_bounds"]


def operation(*, rounds=False, jumps=False):
    def register(make):
        OPERATIONS[make.__name__] = make, rounds, jumps
        return make

    return register


def some_axis(rng, shape):
    """The longest axis, more often than not."""
    return int(np.argmax(shape)) if rng.random() < 0.6 else rng.randrange(len(shape))


def integers(rng, low, high, *shape):
    return np.random.default_rng(rng.getrandbits(32)).integers(low, high, shape).astype(np.int32)


def floats(rng, *shape):
    return integers(rng, -3, 4, *shape).astype(np.float32)


def on(axis, ndim, value, default):
    return tuple(value if a == axis else default for a in range(ndim))


def indices(rng, length, count, mode):
    """Computed rather than constant, so that they can be larger than the budget."""
    step, spill = rng.choice([1, 7, 101]), 0 if mode == "promise_in_bounds" else 3
    return lambda: (jnp.arange(count) * step + 5) % (length + spill)


@operation()
def arithmetic(rng, shape):
    other = floats(rng, *[n if n < 50 and rng.random() < 0.5 else 1 for n in shape])
    return rng.choice([lambda x: x + other, lambda x: x * other, lambda x: 2 - x])


@operation(rounds=True)
def smooth(rng, shape):
    return rng.choice([lambda x: jnp.tanh(x / 8), lambda x: x / (1 + x * x), lambda x: jnp.sqrt(1 + x * x)])


@operation(jumps=True)
def choose(rng, shape):
    return rng.choice([lambda x: jnp.where(x > 0, x, 1.0), lambda x: x * jnp.tri(*(1, *shape)[-2:])[-1]])


@operation()
def transpose(rng, shape):
    order = rng.sample(range(len(shape)), len(shape))
    return lambda x: x.transpose(order)


@operation()
def reshape(rng, shape):
    size, new = math.prod(shape), []
    for _ in range(rng.randrange(3)):
        new.append(rng.choice([d for d in range(1, min(size, 40) + 1) if size % d == 0]))
        size //= new[-1]
    new.insert(rng.randint(0, len(new)), size)
    return lambda x: x.reshape(new)


@operation()
def broadcast(rng, shape):
    axis, count = some_axis(rng, shape), rng.randint(2, 3)
    return rng.choice(
        [lambda x: jnp.repeat(x, count, axis), lambda x: jnp.tile(x, on(axis, x.ndim, count, 1))]
    )


@operation()
def pairs(rng, shape):
    return lambda x: (lambda v: v[:, None] - v[None])(x.ravel()[:120])


@operation()
def strided_slice(rng, shape):
    axis = some_axis(rng, shape)
    cut = slice(rng.randrange(shape[axis]) // 2, None, rng.choice([1, 1, 2, 3, 7, -1, -2]))
    return lambda x: x[on(axis, x.ndim, cut, slice(None))]


@operation()
def pad(rng, shape):
    axis = some_axis(rng, shape)
    low, high = (rng.randint(-(shape[axis] // 3), 20) for _ in range(2))
    config = on(axis, len(shape), (low, high, rng.choice([0, 0, 1, 2])), (0, 0, 0))
    return lambda x: lax.pad(x, 2.0, config)


@operation()
def join(rng, shape):
    axis, shift = some_axis(rng, shape), rng.randint(-40, 40)
    return rng.choice(
        [
            lambda x: jnp.concatenate([x, jnp.flip(x, axis), x + 1], axis),
            lambda x: jnp.stack([x, 2 * x], axis),
            lambda x: jnp.roll(x, shift, axis) - x,
            lambda x: jnp.diff(x, axis=axis, prepend=1.0),
            lambda x: jnp.concatenate(jnp.array_split(x, 10, axis)[::-1], axis),
        ]
    )


@operation()
def dynamic_window(rng, shape):
    axis = some_axis(rng, shape)
    size, start = rng.randint(1, shape[axis]), integers(rng, -5, shape[axis] + 5, 2)

    def part(x):
        return lax.dynamic_slice_in_dim(x, jnp.asarray(start)[0], size, axis)

    return rng.choice(
        [part, lambda x: lax.dynamic_update_slice_in_dim(x, -part(x), jnp.asarray(start)[1], axis)]
    )


@operation()
def total(rng, shape):
    axes = rng.choice([None, some_axis(rng, shape), rng.randrange(len(shape))])
    return rng.choice([lambda x: jnp.atleast_1d(x.sum(axes)), lambda x: x - x.sum(axes, keepdims=True) // 64])


@operation(rounds=True)
def normalise(rng, shape):
    axis = rng.randrange(len(shape))
    return rng.choice(
        [
            lambda x: jax.nn.softmax(jnp.tanh(x / 8), axis),
            lambda x: (x - x.mean(axis, keepdims=True)) / jnp.sqrt(x.var(axis, keepdims=True) + 1),
        ]
    )


@operation(jumps=True)
def extreme(rng, shape):
    axis, reduce = some_axis(rng, shape), rng.choice([jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any])
    return lambda x: x + reduce(x, axis, keepdims=True)


@operation()
def product(rng, shape):
    axis, weights = rng.randrange(len(shape)), floats(rng, min(shape), rng.randint(1, 9))
    return rng.choice(
        [
            lambda x: jnp.tensordot(x, weights, (int(np.argmin(shape)), 0)),
            lambda x: (lambda m: m.T @ jnp.sin(0 * m + jnp.pi / 2).round())(x.reshape(shape[0], -1)[:, :40]),
            lambda x: jnp.atleast_1d(jnp.einsum("...i,...i->...", *[jnp.moveaxis(x, axis, -1)] * 2)),
        ]
    )


@operation()
def convolve(rng, shape):
    axis, kernel = some_axis(rng, shape), floats(rng, 2, 1, rng.choice([1, 3, 4, 30]))
    stride, spread, dilation = (rng.choice([1, 1, 2, 3]) for _ in range(3))
    padding = [(rng.randint(0, 40), kernel.shape[-1] * dilation)]

    def apply(x):
        rows = jnp.moveaxis(x, axis, -1).reshape(-1, 1, shape[axis])
        return lax.conv_general_dilated(rows, kernel + x.ravel()[0], [stride], padding, [spread], [dilation])

    return apply


@operation(jumps=True)
def pool(rng, shape):
    axis = some_axis(rng, shape)
    width = on(axis, len(shape), min(rng.choice([2, 3, 25]), shape[axis]), 1)
    stride, padding = on(axis, len(shape), rng.choice([1, 2, 5]), 1), rng.choice(["SAME", "VALID"])
    start, combine = rng.choice([(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    return lambda x: lax.reduce_window(x, start, combine, width, stride, padding)


@operation()
def running_sum(rng, shape):
    axis, reverse = some_axis(rng, shape), rng.random() < 0.5
    return lambda x: lax.cumsum(x, axis, reverse)


@operation(rounds=True, jumps=True)
def running_other(rng, shape):
    axis, reverse = some_axis(rng, shape), rng.random() < 0.5
    run = rng.choice([lax.cummax, lax.cummin, lax.cumlogsumexp, lax.cumprod])
    return lambda x: x + run(1 + jnp.tanh(lax.stop_gradient(x)) / 256, axis, reverse)


@operation(jumps=True)
def order(rng, shape):
    axis = some_axis(rng, shape)
    k = rng.randint(1, min(shape[axis], rng.choice([4, 400])))
    return rng.choice(
        [
            lambda x: jnp.sort(x, axis),
            lambda x: x + jnp.argsort(x, axis),
            lambda x: jnp.add(*lax.top_k(x, k, axis=axis)),
            # Its sort is unstable, so JAX leaves open which of equal elements gets the gradient.
            lambda x: x + jnp.median(lax.stop_gradient(x), axis, keepdims=True),
        ]
    )


@operation(jumps=True)
def count(rng, shape):
    size = rng.choice([5, 700])
    return rng.choice(
        [
            lambda x: x + jnp.searchsorted(jnp.arange(-4.0, 5), x),
            lambda x: jnp.bincount(jnp.abs(x.ravel()).astype(int), x.ravel(), length=size),
            lambda x: x[jnp.nonzero(x > 0, size=size)],
        ]
    )


@operation()
def gather(rng, shape):
    axis, mode = some_axis(rng, shape), rng.choice(MODES)
    rows, width = indices(rng, shape[axis], rng.choice([3, 50, 900]), mode), min(shape[axis], 3)

    def along(x):
        spread = jnp.expand_dims(rows(), [a for a in range(x.ndim) if a != axis])
        wanted = jnp.broadcast_to(spread, [spread.size if a == axis else n for a, n in enumerate(shape)])
        return jnp.take_along_axis(x, wanted, axis, mode, fill_value=7)

    return rng.choice(
        [
            lambda x: x.at[on(axis, x.ndim, rows(), slice(None))].get(mode=mode, fill_value=7),
            lambda x: jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, i, width, axis))(rows()),
            lambda x: x[tuple(rows() % n for n in shape)],
            along,
        ]
    )


@operation(jumps=True)
def scatter(rng, shape):
    axis, mode = some_axis(rng, shape), rng.choice(MODES)
    rows, how = (
        indices(rng, shape[axis], rng.choice([1, 50, 900]), mode),
        rng.choice(["add", "set", "min", "max"]),
    )

    def apply(x):
        where = on(axis, x.ndim, rows(), slice(None))
        values = x[where] + jnp.arange(x[where].size).reshape(x[where].shape) % 5
        return getattr(x.at[where], how)(values, mode=mode)

    return apply


@operation()
def noise(rng, shape):
    seed = rng.randrange(100)
    return rng.choice(
        [
            lambda x: x + jax.random.randint(jax.random.key(seed), x.shape, -3, 4),
            lambda x: (
                x
                * jax.vmap(jax.random.bernoulli)(jax.random.split(jax.random.key(seed), x.size)).reshape(
                    shape
                )
            ),
            lambda x: jax.random.permutation(jax.random.key(seed), x),
        ]
    )


@operation(rounds=True)
def linear_algebra(rng, shape):
    def tall(x):
        columns = jnp.tanh(x.ravel()[:, None] / 4 + jnp.arange(3.0))
        return jnp.concatenate([9 * jnp.eye(3) - 1, columns])

    return rng.choice(
        [
            lambda x: jnp.linalg.qr(tall(x))[0],
            lambda x: jnp.linalg.lstsq(tall(x), tall(x)[::-1, 0])[0],
            lambda x: jax.scipy.linalg.solve_triangular(jnp.tri(3).T + 1, tall(x).T),
            lambda x: jnp.fft.rfft(tall(x)).imag,
        ]
    )


@operation()
def loop(rng, shape):
    reverse, turns = rng.random() < 0.5, rng.randint(0, 3)
    return rng.choice(
        [
            lambda x: lax.scan(lambda c, row: (row - c, c + row), x[0], x, reverse=reverse)[1],
            lambda x: lax.fori_loop(0, turns, lambda i, c: c + jnp.flip(c) - x.sum(0), x),
            lambda x: lax.fori_loop(0, turns, lambda i, c: c.at[i % len(c)].add(c[-1]), x),
            lambda x: lax.switch(jnp.asarray(turns), [lambda a: a, jnp.flip, lambda a: a.cumsum(0)], x),
        ]
    )


def random_program(rng, lengths=(97, 240, 331, 1000), most_elements=20_000):
    """A function, its arguments, and the names of its operations."""
    long = rng.choice(lengths)
    shape = rng.choice(
        [(long * 3,), (long, 3), (long, 8), (5, long), (41, 53), (long // 4, 4, 3), (3, long // 2, 2)]
    )
    arguments = [floats(rng, *shape) for _ in range(2)]
    shapes, exact, steps, names = [shape, shape], [True, True], [], []
    wanted = rng.randint(1, 5)
    for _ in range(30):
        name = rng.choice(sorted(OPERATIONS))
        make, rounds, jumps = OPERATIONS[name]
        source = len(shapes) - 1 if rng.random() < 0.7 else rng.randrange(len(shapes))
        function = make(rng, shapes[source])
        result = jax.eval_shape(function, jax.ShapeDtypeStruct(shapes[source], np.float32))
        if (jumps and not exact[source]) or not 0 < result.size <= most_elements or result.ndim > 4:
            continue
        twins = [i for i, other in enumerate(shapes) if other == result.shape]
        twin = rng.choice(twins) if twins and rng.random() < 0.4 else None
        steps.append((function, source, twin))
        shapes.append(result.shape)
        exact.append(exact[source] and not rounds and (twin is None or exact[twin]))
        names.append(name)
        if len(steps) == wanted:
            break
    extra = rng.randrange(len(shapes))

    def forward(*inputs):
        values = list(inputs)
        for function, source, twin in steps:
            values.append(function(values[source]).astype(np.float32) + (0 if twin is None else values[twin]))
        return values[-1], values[extra].sum(-1)

    def weighted(*inputs):
        result = forward(*inputs)[0]
        return jnp.sum(result * (jnp.arange(result.size) % 3).reshape(result.shape)), result

    transforms = {
        "forward": forward,
        "grad": jax.grad(weighted, (0, 1), has_aux=True),
        "jvp": lambda x, y: jax.jvp(forward, (x, y), (y, x)),
        "vmap": lambda x, y: jax.vmap(forward)(jnp.stack([x, y]), jnp.stack([y, -x])),
    }
    transform = rng.choice(["forward", "forward", "grad", "grad", "grad", "jvp", "vmap"])
    return transforms[transform], arguments, [*names, transform]
