"""Ordinary programs, as the libraries' users write them. Each entry of `PROGRAMS` returns a function and its arguments."""

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro import infer

PROGRAMS = {}


def program(make):
    PROGRAMS[make.__name__] = make
    return make


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def positive(size):
    return normal(size, size) @ normal(size, size).T / size + np.eye(size, dtype=np.float32)


def key():
    return jax.random.key(7)


def training_step(model, x, **options):
    """The loss, its gradient and the new batch statistics of a Linen model."""

    def step(variables, x, key):
        def loss(params):
            y, state = model.apply(
                variables | {"params": params}, x, rngs={"dropout": key}, mutable=["batch_stats"], **options
            )
            return jnp.mean(jnp.square(jax.tree.leaves(y)[-1] - 1)), state

        return jax.value_and_grad(loss, has_aux=True)(variables["params"])

    return step, (jax.jit(lambda: model.init(key(), x, **options))(), x, key())


@program
def flax_mlp_with_dropout():
    layers = [nn.Dense(24), nn.gelu, nn.Dropout(0.2, deterministic=False), nn.LayerNorm(), nn.Dense(3)]
    return training_step(nn.Sequential(layers), normal(8, 10))


@program
def flax_convolutions_with_batch_norm():
    layers = [
        nn.Conv(6, (3, 3), use_bias=False),
        nn.BatchNorm(False),
        nn.relu,
        lambda x: nn.max_pool(x, (2, 2), (2, 2)),
    ]
    return training_step(nn.Sequential([*layers, nn.ConvTranspose(2, (3, 3), (2, 2))]), normal(2, 8, 8, 3))


@program
def flax_depthwise_convolution():
    layers = [
        nn.Conv(8, (3,), feature_group_count=4, kernel_dilation=2),
        nn.GroupNorm(2),
        lambda x: nn.avg_pool(x, (2,)),
    ]
    return training_step(nn.Sequential(layers), normal(2, 11, 4))


@program
def flax_causal_attention():
    model = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)
    return training_step(model, normal(2, 7, 8), mask=nn.make_causal_mask(np.ones((2, 7))))


@program
def flax_lstm():
    return training_step(nn.RNN(nn.OptimizedLSTMCell(6)), normal(3, 9, 4))


@program
def flax_bidirectional_gru():
    return training_step(nn.Bidirectional(nn.RNN(nn.GRUCell(5)), nn.RNN(nn.GRUCell(5))), normal(2, 6, 3))


@program
def flax_embedding():
    return training_step(
        nn.Sequential([nn.Embed(11, 6), nn.RMSNorm(), nn.Dense(2)]), np.int32([[1, 4, 4], [10, 0, 1]])
    )


@program
def flax_orthogonal_initialisation():
    return nn.Dense(9, kernel_init=nn.initializers.orthogonal()).init, (key(), normal(2, 20))


@program
def flax_rematerialised_stack():
    stack = nn.remat_scan(nn.Dense, lengths=(2, 3))
    return training_step(stack(5, dtype=jnp.float32), normal(4, 5))


def optimizing(optimizer):
    def descend(params, x):
        def loss(params):
            return jnp.mean((jnp.tanh(x @ params["w"] + params["b"]) - 0.5) ** 2)

        def step(carry, _):
            params, state = carry
            value, grad = jax.value_and_grad(loss)(params)
            updates, state = optax.with_extra_args_support(optimizer).update(
                grad, state, params, value=value, grad=grad, value_fn=loss
            )
            return (optax.apply_updates(params, updates), state), value

        (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), length=4)
        return params, losses

    return lambda: (descend, ({"w": normal(6, 4) / 3, "b": normal(4)}, normal(16, 6)))


for name, optimizer in {
    "adamw_with_schedule": optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.1, 2, 9))
    ),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=2),
    "lamb": optax.lamb(0.01),
    "lbfgs_with_line_search": optax.lbfgs(),
    "muon": optax.contrib.muon(0.01),
    "accumulation": optax.MultiSteps(optax.apply_if_finite(optax.lion(0.01), 3), 2).gradient_transformation(),
}.items():
    PROGRAMS[f"optax_{name}"] = optimizing(optimizer)


@program
def optax_ctc_loss():
    def loss(logits, labels):
        return optax.ctc_loss(logits, jnp.zeros((2, 9)), labels, jnp.zeros((2, 3))).sum()

    return jax.value_and_grad(loss), (normal(2, 9, 5), np.int32([[1, 2, 2], [4, 3, 1]]))


@program
def optax_assignment():
    return optax.assignment.hungarian_algorithm, (normal(6, 6),)


def equinox_gradient(model, x, apply):
    arrays, rest = eqx.partition(model, eqx.is_array)
    return jax.value_and_grad(lambda arrays, x: jnp.mean(apply(eqx.combine(arrays, rest), x) ** 2)), (
        arrays,
        x,
    )


@program
def equinox_mlp():
    return equinox_gradient(
        eqx.nn.MLP(4, 2, 12, 2, key=key()), normal(5, 4), lambda model, x: jax.vmap(model)(x)
    )


@program
def equinox_attention_with_rotary_positions():
    def apply(model, x):
        rotated = eqx.nn.RotaryPositionalEmbedding(8)(x)
        return model(rotated, rotated, x)

    return equinox_gradient(eqx.nn.MultiheadAttention(2, 8, key=key()), normal(6, 8), apply)


@program
def equinox_convolution():
    model = eqx.nn.Sequential([eqx.nn.Conv2d(2, 3, 3, padding="SAME", padding_mode="CIRCULAR", key=key())])
    return equinox_gradient(model, normal(2, 6, 6), lambda model, x: eqx.nn.AdaptiveAvgPool2d(2)(model(x)))


@program
def equinox_checked_root():
    return lambda x: jnp.sqrt(eqx.error_if(x, (x < 0).any(), "negative")), (abs(normal(5)),)


def solving(solver, **options):
    def solve(rates):
        def field(t, y, rates):
            return jnp.stack([rates[0] * y[0] - y[0] * y[1], y[0] * y[1] - rates[1] * y[1]])

        times = diffrax.SaveAt(ts=jnp.linspace(0, 2, 5))
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), solver, 0, 2, 0.1, jnp.ones(2), rates, saveat=times, **options
        ).ys

    return solve


ADAPTIVE = diffrax.PIDController(1e-5, 1e-6)


@program
def diffrax_adaptive():
    return solving(diffrax.Tsit5(), stepsize_controller=ADAPTIVE), (np.float32([1.5, 0.7]),)


@program
def diffrax_batch_of_solves():
    return jax.vmap(solving(diffrax.Dopri5(), stepsize_controller=ADAPTIVE)), (abs(normal(3, 2)),)


@program
def diffrax_implicit():
    return solving(diffrax.Kvaerno3(), stepsize_controller=ADAPTIVE), (np.float32([1.5, 0.7]),)


@program
def diffrax_gradient():
    return jax.grad(lambda rates: solving(diffrax.Heun(), max_steps=32)(rates).sum()), (
        np.float32([1.5, 0.7]),
    )


@program
def diffrax_stochastic():
    def solve(key):
        noise = diffrax.ControlTerm(lambda t, y, _: 0.3 * y, diffrax.VirtualBrownianTree(0, 1, 1e-2, (), key))
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: -y), noise)
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, 1, 0.05, 1.0).ys

    return solve, (key(),)


def regression(x, y=None):
    weights = numpyro.sample("weights", dist.Normal().expand([3]).to_event(1))
    numpyro.sample("y", dist.Normal(x @ weights, numpyro.sample("noise", dist.HalfNormal())), obs=y)


def sampling(kernel):
    def sample(key, x, y):
        state = kernel.init(key, 2, None, (x, y), {})
        return jax.lax.fori_loop(0, 3, lambda _, state: kernel.sample(state, (x, y), {}), state).z

    return sample, (key(), normal(12, 3), normal(12))


@program
def numpyro_nuts():
    return sampling(
        infer.NUTS(regression, step_size=0.02, adapt_step_size=False, dense_mass=True, max_tree_depth=3)
    )


@program
def numpyro_hmc():
    return sampling(
        infer.HMC(regression, step_size=0.02, adapt_step_size=False, num_steps=4, trajectory_length=None)
    )


@program
def numpyro_variational():
    def fit(key, x, y):
        svi = infer.SVI(
            regression,
            infer.autoguide.AutoMultivariateNormal(regression),
            optax.adam(0.05),
            infer.Trace_ELBO(),
        )
        state, losses = jax.lax.scan(lambda state, _: svi.update(state, x, y), svi.init(key, x, y), length=5)
        return svi.get_params(state), losses

    return fit, (key(), normal(12, 3), normal(12))


@program
def numpyro_distributions():
    def draw(key, covariance):
        families = [dist.Gamma(2.5), dist.Dirichlet(jnp.ones(3)), dist.Poisson(4.0), dist.StudentT(5.0)]
        families += [dist.MultivariateNormal(0.0, covariance), dist.LKJCholesky(3), dist.Binomial(9, 0.3)]
        return [(x := family.sample(key, (4,)), family.log_prob(x)) for family in families]

    return draw, (key(), positive(3))


@program
def numpyro_gaussian_process():
    def log_density(scale, x, y):
        covariance = jnp.exp(-((x[:, None] - x) ** 2) / scale) + 0.1 * jnp.eye(len(x))
        return dist.MultivariateNormal(0.0, covariance).log_prob(y)

    return jax.value_and_grad(log_density), (np.float32(1.5), normal(40), normal(40, seed=1))


def product_of_svd(a):
    u, s, vt = jnp.linalg.svd(a, full_matrices=False)
    return s, (u * s) @ vt


def square_root(a):
    w, v = jnp.linalg.eigh(a)
    return (v * jnp.sqrt(w)) @ v.T


def spectrum(a):
    w, v = jnp.linalg.eig(a)
    return jnp.sort(abs(w)), (v * w) @ jnp.linalg.inv(v)


def heat(x):
    squares = jnp.fft.fftfreq(24)[:, None] ** 2 + jnp.fft.rfftfreq(30) ** 2
    return jax.lax.fori_loop(0, 5, lambda _, x: jnp.fft.irfft2(jnp.fft.rfft2(x) * jnp.exp(-squares)), x)


def kalman_filter(observations, transition):
    def step(belief, observation):
        mean, covariance = transition @ belief[0], transition @ belief[1] @ transition.T + jnp.eye(3)
        gain = jnp.linalg.solve(covariance + jnp.eye(3), covariance).T
        return (mean + gain @ (observation - mean), covariance - gain @ covariance), mean

    return jax.lax.scan(step, (jnp.zeros(3), jnp.eye(3)), observations)


for name, function, *arguments in [
    (
        "linalg_solve_and_determinant",
        lambda a, b: (jnp.linalg.solve(a, b), jnp.linalg.slogdet(a)),
        positive(150),
        normal(150, 70),
    ),
    ("linalg_batch_of_inverses", jnp.linalg.inv, normal(50, 4, 4) / 4 + np.eye(4, dtype=np.float32)),
    ("linalg_gradient_of_cholesky", jax.grad(lambda a: jnp.linalg.cholesky(a).sum()), positive(70)),
    ("linalg_least_squares", lambda a, b: jnp.linalg.lstsq(a, b)[0], normal(90, 40), normal(90)),
    ("linalg_complex_qr", jnp.linalg.qr, normal(100, 75) + 1j * normal(100, 75, seed=1)),
    ("linalg_svd", product_of_svd, normal(140, 200)),
    ("linalg_square_root", square_root, positive(150)),
    ("linalg_eigenvalues", spectrum, normal(40, 40) / 6),
    ("linalg_exponential", jsp.linalg.expm, normal(20, 20) / 4),
    ("linalg_root_by_schur", jsp.linalg.sqrtm, positive(40) + normal(40, 40) / 20),
    ("linalg_polynomial_fit", lambda x, y: jnp.polyfit(x, y, 3), normal(30), normal(30, seed=1)),
    ("linalg_kalman_filter", kalman_filter, normal(20, 3), normal(3, 3) / 3),
    ("fft_heat_equation", heat, normal(24, 30)),
    ("fft_convolution", jsp.signal.fftconvolve, normal(101), normal(17)),
    (
        "fft_gradient_of_a_spectrogram",
        jax.grad(lambda x: abs(jsp.signal.stft(x, nperseg=32)[2]).sum()),
        normal(200),
    ),
    ("fft_cosine_transform", jsp.fft.dctn, normal(9, 12)),
    (
        "random_bits_from_xla",
        lambda seed: jax.random.normal(jax.random.key(seed, impl="rbg"), (5, 7)),
        np.int32(3),
    ),
    (
        "weights_of_four_bits",
        lambda w, x: x @ w.astype(np.float32),
        (normal(8, 6) * 3).astype(jnp.int4),
        normal(8),
    ),
]:
    PROGRAMS[name] = lambda function=function, arguments=arguments: (function, arguments)
