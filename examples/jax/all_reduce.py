"""Data-parallel training that keeps XLA's compute: jitted gradients, one fused all-reduce, a jitted update.

crossrep launch -n 4 -- python examples/jax/all_reduce.py
"""

import crossrep
import jax
import jax.numpy as jnp
import numpy as np

Weights = dict[str, jax.Array]


@jax.jit
@jax.value_and_grad
def loss_and_gradients(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((x @ weights["slope"] + weights["offset"] - y) ** 2)


@jax.jit
def update(weights: Weights, gradients: Weights) -> Weights:
    return {name: weight - 0.2 * gradients[name] for name, weight in weights.items()}


with crossrep.join() as group:
    x = np.random.default_rng(group.rank).normal(size=(64, 3)).astype(np.float32)
    y = x @ np.array([1, -2, 3], np.float32) + 0.5
    weights = {"slope": jnp.zeros(3), "offset": jnp.zeros(())}
    for _ in range(50):
        loss, gradients = group.all_reduce(loss_and_gradients(weights, x, y), "mean")
        weights = update(weights, gradients)
    print(f"slope {np.array(weights['slope'], float).round(3)}, offset {weights['offset']:.3f}")
