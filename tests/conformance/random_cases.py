"""The ops that have many settings, with those drawn at random. Values are small integers, so order cannot matter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def numbers(rng, shape, dtype=np.float32):
    return rng.integers(-4, 5, tuple(shape)).astype(dtype)


def sizes(rng, rank, low=1, high=5):
    return rng.integers(low, high, rank).tolist()


def order(rng, rank):
    return rng.permutation(rank).tolist()


def some(rng, items):
    return [item for item in items if rng.random() < 0.5]


def edges(rng, rank, low):
    return [tuple(sizes(rng, 2, low, 3)) for _ in range(rank)]


def rearrange(rng):
    rank = rng.integers(1, 5)
    shape, axes, flipped = sizes(rng, rank, 2, 6), order(rng, rank), some(rng, range(rank))
    padding = [(*pair, int(rng.integers(3))) for pair in edges(rng, rank, -1)]
    starts, steps = sizes(rng, rank, 0, 2), sizes(rng, rank, 1, 3)

    def apply(x, places):
        x = lax.rev(x.transpose(axes), flipped)
        part = lax.slice(x, starts, x.shape, steps)
        return [
            lax.pad(x, 9.0, padding),
            jnp.concatenate([part.reshape(-1, part.shape[-1]), -part.reshape(-1, part.shape[-1])], 1),
            lax.dynamic_slice(x, list(places), part.shape, allow_negative_indices=False),
            lax.dynamic_update_slice(x, part, list(places), allow_negative_indices=False),
        ]

    return apply, [numbers(rng, shape), numbers(rng, [rank], np.int32)]


def dot(rng):
    batch, depth, rows, columns = (sizes(rng, rng.integers(3)) for _ in range(4))
    sides, dtype = [], rng.choice([np.float32, np.int32])
    for free in rows, columns:
        shape = batch + depth + free
        axes = order(rng, len(shape))
        places = np.argsort(axes).tolist()
        array = numbers(rng, [shape[axis] for axis in axes], dtype)
        sides.append((array, places[len(batch) : len(batch + depth)], places[: len(batch)]))
    arrays, contracting, batched = zip(*sides)
    return functools.partial(lax.dot_general, dimension_numbers=(contracting, batched)), list(arrays)


def convolution(rng):
    rank, groups, by_batch = int(rng.integers(3)), int(rng.integers(1, 4)), rng.random() < 0.3
    batch, features, outputs = sizes(rng, 3, 1, 3)
    image = [batch * groups, features] if by_batch else [batch, features * groups]
    shapes = [image + sizes(rng, rank, 3, 7), [outputs * groups, features, *sizes(rng, rank, 1, 4)]]
    roles = [tuple(order(rng, rank + 2)) for _ in range(3)]
    apply = functools.partial(
        lax.conv_general_dilated,
        window_strides=sizes(rng, rank, 1, 3),
        padding=edges(rng, rank, -1),
        lhs_dilation=sizes(rng, rank, 1, 3),
        rhs_dilation=sizes(rng, rank, 1, 3),
        dimension_numbers=lax.ConvDimensionNumbers(*roles),
        feature_group_count=1 if by_batch else groups,
        batch_group_count=groups if by_batch else 1,
    )
    return apply, [numbers(rng, shape).transpose(np.argsort(role)) for shape, role in zip(shapes, roles)]


def windows(rng):
    rank = rng.integers(1, 4)
    window = [sizes(rng, rank, 1, 4), sizes(rng, rank, 1, 3), edges(rng, rank, 0)]
    dilations = [sizes(rng, rank, 1, 3), sizes(rng, rank, 1, 3)]

    def pair(a, b):
        return a[0] + b[0], lax.min(a[1], b[1])

    def apply(x):
        return [
            lax.reduce_window(x, 0.0, lax.add, *window, *dilations),
            lax.reduce_window((x, -x), (0.0, 9.0), pair, *window, *dilations),
            jax.grad(lambda v: (lax.reduce_window(v, -np.inf, lax.max, *window).clip(-9) ** 2).sum())(x),
        ]

    return apply, [numbers(rng, sizes(rng, rank, 3, 7))]


def reduce_and_sort(rng):
    rank = rng.integers(1, 5)
    shape, axes, axis = sizes(rng, rank), some(rng, range(rank)), int(rng.integers(rank))
    shape[rng.integers(rank)] = int(rng.integers(1, 40))

    def pair(a, b):
        return a[0] + b[0], a[1] ^ b[1]

    def apply(x, y):
        return [
            [x.sum(axes), y.max(axes), lax.reduce((x, y), (0.0, 0), pair, axes), x.argmin(axis)],
            [lax.cumsum(y, axis, reverse=bool(axes)), lax.top_k(x, (shape[-1] + 1) // 2)],
            [lax.sort((x, y), axis, num_keys=count) for count in (1, 2)],
        ]

    return apply, [numbers(rng, shape), numbers(rng, shape, np.int32)]


def indexing(rng):
    rank = rng.integers(1, 5)
    shape, batched = sizes(rng, rank), some(rng, some(rng, range(1, rank)))
    others = [axis for axis in order(rng, rank) if axis not in batched]
    collapsed, indexed = sorted(some(rng, others)), others[: rng.integers(1, len(others) + 1)]
    slice_sizes = [
        1 if axis in batched + collapsed else int(rng.integers(shape[axis])) + 1 for axis in range(rank)
    ]
    batch = sizes(rng, rng.integers(3)) + [shape[axis] for axis in batched]
    within = len(others) - len(collapsed)
    offsets = sorted(order(rng, len(batch) + within)[:within])
    settings = [
        *map(tuple, (offsets, collapsed, indexed, batched, range(len(batch) - len(batched), len(batch))))
    ]

    def apply(x, indices):
        slices = lax.gather(x, indices, lax.GatherDimensionNumbers(*settings), slice_sizes, mode="clip")
        scatters = lax.scatter_add, lax.scatter_min, lax.scatter_sub
        where = lax.ScatterDimensionNumbers(*settings)
        return [slices, *(scatter(x, indices, slices + 1, where) for scatter in scatters)]

    return apply, [numbers(rng, shape), rng.integers(-1, 4, (*batch, len(indexed)), np.int32)]


def add_all(corpus, seed, draws=8):
    rng = np.random.default_rng(seed)
    for draw in rearrange, dot, convolution, windows, reduce_and_sort, indexing:
        functions, arguments = zip(*(draw(rng) for _ in range(draws)))

        def apply_all(*arguments, functions=functions):
            # The sign of a zero depends on how a sum is grouped.
            results = [function(*given) for function, given in zip(functions, arguments)]
            return jax.tree.map(lambda result: jnp.where(result == 0, 0, result), results)

        corpus.add_lowered(f"random/{draw.__name__.replace('_', '-')}", apply_all, arguments, 0, whole=False)
