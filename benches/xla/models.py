"""The programs that are timed. `shrink` divides their sizes."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

DEVICES = 2
RANDOM = np.random.default_rng(0)

Layers = list[tuple[jax.Array, jax.Array]]


class Model(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: list[Any]
    # For results that are not unique, or that rounding changes much: what to compare in their place.
    invariant: Callable[..., Any] = lambda *results: results


def normal(*shape: int, deviation: float = 1.0) -> np.ndarray:
    return RANDOM.normal(0, deviation, shape).astype(np.float32)


def sharded(function: Callable[..., Any], in_specs: tuple[P, ...], out_specs: Any) -> Callable[..., Any]:
    mesh = Mesh(np.array(jax.devices("cpu")), ("i",))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def mlp_step(shrink: int) -> Model:
    def loss_of(layers: Layers, x: jax.Array, labels: jax.Array) -> jax.Array:
        for weights, biases in layers[:-1]:
            x = jax.nn.relu(x @ weights + biases)
        logits = x @ layers[-1][0] + layers[-1][1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    def step(layers: Layers, x: jax.Array, labels: jax.Array) -> tuple[Layers, jax.Array]:
        loss, gradients = lax.pmean(jax.value_and_grad(loss_of)(layers, x, labels), "i")
        return jax.tree.map(lambda value, gradient: value - 0.01 * gradient, layers, gradients), loss

    widths, batch = [784 // shrink, 1024 // shrink, 1024 // shrink, 10], 256 * DEVICES // shrink
    layers = [
        (normal(m, n, deviation=m**-0.5), normal(n, deviation=0.1)) for m, n in itertools.pairwise(widths)
    ]
    arguments = [layers, normal(batch, widths[0]), RANDOM.integers(0, 10, batch, np.int32)]
    return Model("MLP step", sharded(step, (P(), P("i"), P("i")), P()), arguments)


def attention_block(shrink: int) -> Model:
    def block(x: jax.Array, qkv: jax.Array, out: jax.Array) -> jax.Array:
        q, k, v = jnp.einsum("btd,dchk->cbhtk", jax.nn.standardize(x), qkv)
        scores = q @ k.swapaxes(-1, -2) / k.shape[-1] ** 0.5
        attended = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)) @ v
        mixed: jax.Array = lax.psum(jnp.einsum("bhtk,hkd->btd", attended, out), "i")
        return x + mixed

    batch, tokens, width, heads = 4, 512 // shrink, 512 // shrink, 8
    qkv = normal(width, 3, heads, width // heads, deviation=width**-0.5)
    arguments = [
        normal(batch, tokens, width),
        qkv,
        normal(heads, width // heads, width, deviation=width**-0.5),
    ]
    return Model("Attention block", sharded(block, (P(), P(None, None, "i"), P("i")), P()), arguments)


def convolution_step(shrink: int) -> Model:
    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def loss_of(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
        for kernel in kernels:
            x = jax.nn.relu(convolve(x, kernel))
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return (x**2).mean()

    def step(kernels: list[jax.Array], x: jax.Array) -> Any:
        return lax.pmean(jax.value_and_grad(loss_of)(kernels, x), "i")

    kernels = [normal(3, 3, m, n, deviation=(9 * m) ** -0.5) for m, n in itertools.pairwise([3, 32, 64, 64])]
    side = max(32 // shrink, 8)
    images = normal(32 * DEVICES // shrink, side, side, 3)
    return Model("Convolution step", sharded(step, (P(), P("i")), P()), [kernels, images])


def transformer_step(shrink: int) -> Model:
    batch, tokens, width, heads = 4 * DEVICES, 128 // shrink, 256 // shrink, 4

    def dropout(key: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    def loss_of(layers: list[list[jax.Array]], x: jax.Array, key: jax.Array) -> jax.Array:
        for qkv, out, up, down in layers:
            key, *keys = jax.random.split(key, 4)
            q, k, v = jnp.split((jax.nn.standardize(x) @ qkv).reshape(*x.shape[:2], 3 * heads, -1), 3, axis=2)
            weights = dropout(
                keys[0], jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5)
            )
            x += dropout(keys[1], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ out)
            x += dropout(keys[2], jax.nn.gelu(jax.nn.standardize(x) @ up) @ down)
        return (x**2).mean()

    def step(layers: list[list[jax.Array]], x: jax.Array, seed: jax.Array) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), lax.axis_index("i"))
        return lax.pmean(jax.value_and_grad(loss_of)(layers, x, key), "i")

    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layers = [[normal(m, n, deviation=m**-0.5) for m, n in sizes] for _ in range(2)]
    arguments = [layers, normal(batch, tokens, width), np.array(1, np.int32)]
    return Model("Transformer step with dropout", sharded(step, (P(), P("i"), P()), P()), arguments)


def recurrent_scan(shrink: int) -> Model:
    def run(weights: jax.Array, recurrent: jax.Array, inputs: jax.Array) -> Any:
        def cell(state: tuple[jax.Array, jax.Array], x: jax.Array) -> Any:
            hidden, memory = state
            enter, forget, leave, new = jnp.split(x @ weights + hidden @ recurrent, 4, axis=-1)
            memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(enter) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(leave) * jnp.tanh(memory)
            return (hidden, memory), hidden

        start = jnp.zeros((inputs.shape[1], recurrent.shape[0]))
        return lax.scan(cell, (start, start), inputs)[1]

    weights = [normal(16, 128, deviation=0.25), normal(32, 128, deviation=0.15)]
    return Model("Recurrent scan", run, [*weights, normal(4096 // shrink**2, 4, 16)])


def stencil(shrink: int) -> Model:
    def relax(_: jax.Array, grid: jax.Array) -> jax.Array:
        above = lax.ppermute(grid[-1:], "i", [(i, (i + 1) % DEVICES) for i in range(DEVICES)])
        below = lax.ppermute(grid[:1], "i", [(i, (i - 1) % DEVICES) for i in range(DEVICES)])
        padded = jnp.pad(jnp.concatenate([above, grid, below]), ((0, 0), (1, 1)))
        return 0.25 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])

    def run(grid: jax.Array) -> Any:
        return lax.fori_loop(0, 50, relax, grid)

    return Model(
        "Stencil with halos", sharded(run, (P("i"),), P("i")), [normal(1024 // shrink, 1024 // shrink)]
    )


def monte_carlo(shrink: int) -> Model:
    def price(seed: jax.Array) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), lax.axis_index("i"))
        paths = 100 * jnp.exp(jnp.cumsum(0.02 * jax.random.normal(key, (32768 // shrink**2, 64)), axis=1))
        return lax.pmean(jnp.maximum(paths.mean(axis=1) - 100, 0).mean(), "i")

    return Model("Monte Carlo", sharded(price, (P(),), P()), [np.array(1, np.int32)])


def scalar_loop(shrink: int) -> Model:
    def run(start: jax.Array) -> Any:
        def step(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> Any:
            number, mean = state
            number = jnp.where(number == 1, start, jnp.where(number % 2 == 0, number // 2, 3 * number + 1))
            return number, 0.999 * mean + 0.001 * number

        return lax.fori_loop(0, 1_000_000 // shrink**2, step, (start, 0.0))

    return Model("Scalar loop", run, [np.array(27, np.int32)])


def clustering(shrink: int) -> Model:
    def run(points: jax.Array, centres: jax.Array) -> Any:
        def improve(_: jax.Array, centres: jax.Array) -> Any:
            nearest = ((points[:, None] - centres) ** 2).sum(axis=-1).argmin(axis=1)
            members = jax.nn.one_hot(nearest, len(centres))
            sums, counts = lax.psum((members.T @ points, members.sum(axis=0)), "i")
            return sums / jnp.maximum(counts, 1)[:, None]

        return lax.fori_loop(0, 5, improve, centres)

    centres = normal(32, 16, deviation=4)
    count = 32768 // shrink**2
    points = centres[RANDOM.integers(0, 32, count)] + normal(count, 16)
    return Model("Clustering", sharded(run, (P("i"), P()), P()), [points, centres])


def large_products(shrink: int) -> Model:
    side = 1024 // shrink
    matrices = [normal(side, side, deviation=side**-0.5) for _ in range(3)]
    return Model("Large products", lambda a, b, c: jnp.tanh(a @ b) @ c.T, matrices)


def linear_algebra(shrink: int) -> list[Model]:
    side = 512 // shrink
    general = normal(side, side, deviation=side**-0.5)
    positive = general @ general.T + np.eye(side, dtype=np.float32)

    def real_parts(*results: jax.Array) -> list[jax.Array]:
        return [part for result in results for part in (result.real, result.imag)]

    return [
        Model("`cholesky`", jnp.linalg.cholesky, [positive]),
        Model("`solve`", jnp.linalg.solve, [positive, general]),
        Model("`qr`", jnp.linalg.qr, [positive]),
        Model("`eigh`", jnp.linalg.eigh, [positive], lambda w, v: [v * w @ v.T]),
        Model("`svd`", jnp.linalg.svd, [general], lambda u, s, vt: [u * s @ vt]),
        Model(
            "`eig`",
            lambda a: real_parts(*jnp.linalg.eig(a)),
            [general],
            lambda w, _, *vectors: [np.sort(w), np.hypot(*vectors).sum() / side**1.5],
        ),
        Model("`fft2`", lambda a: real_parts(jnp.fft.fft2(a)), [general]),
    ]


def programs(shrink: int) -> list[Model]:
    kinds = [
        mlp_step,
        attention_block,
        convolution_step,
        transformer_step,
        recurrent_scan,
        stencil,
        monte_carlo,
        scalar_loop,
        clustering,
        large_products,
    ]
    return [kind(shrink) for kind in kinds]
