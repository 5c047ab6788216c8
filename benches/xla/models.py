"""The programs that are timed. `shrink` divides their sizes."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

DEVICES = 2
RANDOM = np.random.default_rng(0)

Layers = list[tuple[jax.Array, jax.Array]]


class Model(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: list[Any]


def normal(*shape: int, deviation: float = 1.0) -> np.ndarray:
    return RANDOM.normal(0, deviation, shape).astype(np.float32)


def sharded(function: Callable[..., Any], in_specs: tuple[P, ...], out_specs: P) -> Callable[..., Any]:
    mesh = Mesh(np.array(jax.devices("cpu")), ("i",))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def mlp_step(shrink: int) -> Model:
    def loss_of(layers: Layers, x: jax.Array, labels: jax.Array) -> jax.Array:
        for weights, biases in layers[:-1]:
            x = jax.nn.relu(x @ weights + biases)
        logits = x @ layers[-1][0] + layers[-1][1]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    def step(layers: Layers, x: jax.Array, labels: jax.Array) -> tuple[Layers, jax.Array]:
        loss, gradients = jax.lax.pmean(jax.value_and_grad(loss_of)(layers, x, labels), "i")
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
        mixed: jax.Array = jax.lax.psum(jnp.einsum("bhtk,hkd->btd", attended, out), "i")
        return x + mixed

    batch, tokens, width, heads = 4, 512 // shrink, 512 // shrink, 8
    qkv = normal(width, 3, heads, width // heads, deviation=width**-0.5)
    arguments = [
        normal(batch, tokens, width),
        qkv,
        normal(heads, width // heads, width, deviation=width**-0.5),
    ]
    return Model("Attention block", sharded(block, (P(), P(None, None, "i"), P("i")), P()), arguments)
