"""Samples a regression's posterior with NumPyro, in a chain on each device."""

import jax
import numpy as np
import numpyro
from numpyro.distributions import Exponential, Normal
from numpyro.infer import MCMC, NUTS

# A sampler amplifies every difference in rounding.
jax.config.update("jax_enable_x64", True)
print(jax.devices())
x = np.linspace(-1, 1, 40)
y = 2 * x + 1 + 0.3 * np.random.default_rng(0).normal(size=40)


def model():
    line = numpyro.sample("slope", Normal(0, 5)) * x + numpyro.sample("offset", Normal(0, 5))
    numpyro.sample("y", Normal(line, numpyro.sample("noise", Exponential(1))), obs=y)


mcmc = MCMC(NUTS(model), num_warmup=30, num_samples=20, num_chains=jax.device_count())
mcmc.run(jax.random.key(0), extra_fields=("potential_energy",))
for energy in mcmc.get_extra_fields()["potential_energy"][::4]:
    print(f"loss {energy:.6f}")
