"""Fits the rates of a predator and prey model with Diffrax."""

import diffrax
import jax
import jax.numpy as jnp
import optax

print(jax.devices())
times = jnp.linspace(0, 3, 10)


def growth(time, populations, rates):
    prey, predators = populations
    return jnp.array([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])


def solve(rates):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(growth),
        diffrax.Tsit5(),
        t0=0,
        t1=3,
        dt0=0.1,
        y0=jnp.array([2.0, 1.0]),
        args=rates,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
    ).ys


observed = solve(jnp.array([1.2, 0.8, 0.6, 1.0]))
loss_and_gradient = jax.jit(jax.value_and_grad(lambda rates: ((solve(rates) - observed) ** 2).mean()))
rates, optimizer = jnp.ones(4), optax.adam(0.02)
moments = optimizer.init(rates)
for _ in range(10):
    loss, gradient = loss_and_gradient(rates)
    updates, moments = optimizer.update(gradient, moments)
    rates = optax.apply_updates(rates, updates)
    print(f"loss {loss:.6f}")
