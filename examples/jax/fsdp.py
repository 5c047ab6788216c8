"""Trains a classifier with Flax and Optax, with its weights sharded over all devices (FSDP).

It is an ordinary JAX script. Only the environment says where it runs:

    JAX_NUM_CPU_DEVICES=2 python fsdp.py                                 # on this machine's CPU
    JAX_PLATFORMS=crossrep CROSSREP_SERVER=http://HOST:7420 python fsdp.py   # on a pool
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax  # type: ignore[import-untyped]

FEATURES, CLASSES, BATCH = 256, 16, 256


class Classifier(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(self.width)(x)
        for _ in range(3):
            x += nn.gelu(nn.Dense(self.width)(nn.LayerNorm()(x)))
        return nn.Dense(CLASSES)(x)


def batches(rows: jax.sharding.Sharding) -> Iterator[Any]:
    """Points around a centre for each class."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLASSES, FEATURES))
    # Every device gets as many rows.
    size = math.ceil(BATCH / rows.num_devices) * rows.num_devices
    while True:
        labels = random.integers(CLASSES, size=size, dtype=np.int32)
        points = 0.1 * centres[labels] + random.normal(size=(size, FEATURES))
        yield jax.device_put((points.astype(np.float32), labels), rows)


def set_up(width: int) -> tuple[Callable[[Any, Any], Any], Any, Iterator[Any]]:
    """Returns the step, the first state and the batches."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("fsdp",))
    rows, whole = jax.NamedSharding(mesh, jax.P("fsdp")), jax.NamedSharding(mesh, jax.P())
    model, optimizer = Classifier(width), optax.adamw(1e-3)

    def initial(key: jax.Array) -> Any:
        weights = model.init(key, np.zeros((1, FEATURES), np.float32))
        return weights, optimizer.init(weights)

    def sharding(array: Any) -> jax.NamedSharding:
        return rows if array.ndim == 2 and array.shape[0] % mesh.size == 0 else whole

    key = jax.random.key(0)
    shardings = jax.tree.map(sharding, jax.eval_shape(initial, key))

    def loss_of(weights: Any, points: jax.Array, labels: jax.Array) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(weights, points), labels).mean()

    @functools.partial(jax.jit, out_shardings=(shardings, whole), donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    return step, jax.jit(initial, out_shardings=shardings)(key), batches(rows)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--width", type=int, default=512)
    options = parser.parse_args()
    print(jax.devices())
    step, state, data = set_up(options.width)
    for number in range(options.steps):
        state, loss = step(state, next(data))
        if number % 5 == 0:
            print(f"step {number}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
