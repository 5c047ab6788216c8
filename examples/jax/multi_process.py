"""Data-parallel training in plain multi-process JAX. The variable puts its collectives on crossrep, in place of Gloo.

for process in 0 1; do
    CROSSREP_REPLACE_GLOO=1 python examples/jax/multi_process.py 127.0.0.1:7500 2 $process &
done; wait
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

coordinator, count, process = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(coordinator, count, process, coordinator_bind_address=coordinator)
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))


@jax.jit
def step(slope: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """The rows are spread over the processes, so XLA adds an all-reduce to the gradient."""
    gradient: jax.Array = jax.grad(lambda it: jnp.mean((x @ it - y) ** 2))(slope)
    return slope - 0.2 * gradient


own = np.random.default_rng(process).normal(size=(64, 3)).astype(np.float32)
x = jax.make_array_from_process_local_data(rows, own)
y = jax.make_array_from_process_local_data(rows, own @ np.array([1, -2, 3], np.float32))
slope = jnp.zeros(3)
for _ in range(50):
    slope = step(slope, x, y)
print(f"slope {np.array(slope, float).round(3)}")
