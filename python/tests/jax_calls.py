"""A catalogue of calls into `jax.numpy`, `jax.lax`, `jax.scipy` and `jax.random`, and a seeded sample of it.

Each line of a table names functions that take the same kinds of argument. A letter stands for an array that is
drawn anew for each call, as `arrays` says.
"""

import random as choosing

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random, scipy

NUMPY = {
    "x": """abs negative sign square exp expm1 exp2 sin cos tan sinh cosh tanh arctan arcsinh cbrt floor ceil trunc
        rint round sinc deg2rad rad2deg signbit isfinite i0 frexp modf nan_to_num sum prod mean std var max min ptp
        median argmax argmin cumsum cumprod sort argsort flip transpose ravel diff gradient triu tril trace diag
        diagonal rot90 fliplr count_nonzero nanmean nanmax nanstd nancumsum nanmedian cov corrcoef unwrap
        trapezoid histogram ediff1d fft.fft fft.ifft fft.rfft fft.irfft fft.fft2 fft.rfft2 fft.fftshift linalg.norm
        linalg.pinv linalg.svdvals linalg.matrix_rank""",
    "p": "sqrt log log2 log10 log1p reciprocal",
    "u": "arcsin arccos arctanh",
    "z": "abs angle conj real imag exp sqrt log sin tanh sum mean fft.fft sort_complex",
    "i": "invert bitwise_count abs cumsum sum argsort packbits",
    "s": "linalg.cholesky linalg.inv linalg.det linalg.slogdet linalg.eigvalsh linalg.cond",
    "x, y": """add subtract multiply maximum minimum arctan2 hypot copysign nextafter logaddexp logaddexp2 heaviside
        less greater_equal isclose outer inner vdot kron tensordot append fmax""",
    "x, p": "divide floor_divide remainder fmod",
    "p, x": "power float_power",
    "i, j": "bitwise_and bitwise_or bitwise_xor left_shift right_shift gcd lcm floor_divide remainder isin power",
    "v, w": "dot convolve correlate polyval polymul polyadd meshgrid",
    "s, s": "matmul linalg.solve",
    "x, 0": "expand_dims sum argmax sort cumsum",
    "x, 2": "roll tile repeat pad",
    "x, 0.3": "quantile nanquantile percentile",
    "x, -0.5, 0.5": "clip",
    "x > 0, x, y": "where",
    "x, i % 3": "take",
    "x, i % 3, 1": "take_along_axis",
    "[x, y]": "stack concatenate hstack dstack block",
    "jnp.sort(v), w": "searchsorted",
    "v, jnp.sort(w), w": "interp",
    "'ij,kj->ik', x, y": "einsum",
    "s, 3": "linalg.matrix_power",
}
LAX = {
    "x": "erf erfc logistic bessel_i0e bessel_i1e cummax cummin cumlogsumexp sort round stop_gradient",
    "p": "rsqrt lgamma digamma",
    "u": "erf_inv",
    "i": "clz population_count bitwise_not",
    "z": "conj neg",
    "s": "linalg.lu linalg.hessenberg linalg.cholesky",
    "x, y": "complex atan2 sort_key_val max",
    "p, p + 1": "igamma igammac pow",
    "i, j": "shift_right_logical shift_right_arithmetic rem div",
    "x, 2": "top_k",
    "x, 3": "integer_pow",
    "x, (0, 1)": "rev",
    "x, 5, 7": "reduce_precision",
    "x, jnp.bfloat16": "convert_element_type",
    "x, jnp.int32": "convert_element_type bitcast_convert_type",
    "x, 0.5, ((1, 0, 1), (0, -1, 0))": "pad",
    "x, (i[0, 0], 1), (2, 2)": "dynamic_slice",
    "x, y[:2, :2], (i[0, 0], 1)": "dynamic_update_slice",
    "x, (0, 1), (3, 3), (2, 1)": "slice",
    "x, y, (((1,), (1,)), ((), ()))": "dot_general",
    "x[None, None], y[None, None, :2, :2], (1, 1), 'SAME'": "conv",
    "x[None, ..., None], y[:2, :2, None, None], (2, 2), 'VALID'": "conv_transpose",
    "x, -np.inf, lax.max, (2, 2), (1, 2), 'SAME'": "reduce_window",
    "i % 2, x, y": "select_n",
    "jnp.add, x": "associative_scan",
    "jnp.tanh, x": "map",
    "lambda carry, row: (carry / 2 + row, carry), x[0], x": "scan",
    "0, i[0, 0], lambda n, a: jnp.sin(a) + n, x": "fori_loop",
    "lambda a: a.sum() < 500, lambda a: 2 * a, p": "while_loop",
    "x[0, 0] > 0, jnp.sin, jnp.cos, y": "cond",
    "i[0, 0] % 3, [jnp.sin, jnp.cos, jnp.exp], y": "switch",
}
SCIPY = {
    "x": """special.erf special.erfc special.expit special.logsumexp special.softmax special.log_softmax special.ndtr
        special.log_ndtr special.i0 special.i1 special.i0e stats.norm.pdf stats.norm.logcdf stats.cauchy.logpdf
        stats.laplace.cdf stats.logistic.sf stats.rankdata stats.sem fft.dct fft.idct fft.dctn signal.detrend
        integrate.trapezoid linalg.lu""",
    "p": "special.gammaln special.gamma special.digamma special.entr special.spence stats.expon.logpdf",
    "abs(u)": "special.logit special.ndtri special.erfinv stats.norm.ppf",
    "s": "linalg.cholesky linalg.inv linalg.det linalg.lu_factor linalg.hessenberg",
    "s / 8": "linalg.expm",
    "v": "linalg.toeplitz",
    "p, p + 1": "special.betaln special.gammainc special.xlogy special.rel_entr stats.gamma.logpdf stats.chi2.logpdf",
    "x, 3": "stats.t.logpdf",
    "i, p": "stats.poisson.logpmf",
    "p, p + 1, abs(u)": "special.betainc",
    "s, s": "linalg.solve linalg.solve_triangular linalg.block_diag",
    "x, y[:2, :2]": "signal.convolve2d signal.correlate2d signal.fftconvolve",
    "s[0], s[1], s": "stats.multivariate_normal.logpdf",
    "x, [p, p], 1": "ndimage.map_coordinates",
}
RANDOM = {
    "key, x.shape": "uniform normal bits exponential gumbel laplace logistic cauchy rademacher maxwell",
    "key, p + 1": "gamma loggamma poisson chisquare pareto rayleigh wald lognormal",
    "key, x": "categorical permutation",
    "key, abs(u)": "bernoulli",
    "key, 0.3, x.shape": "geometric",
    "key, 4.0, x.shape": "t",
    "key, p, p + 1": "beta f",
    "key, p[0]": "dirichlet",
    "key, v, (3,), False": "choice",
    "key, x.shape, -5, 50": "randint",
    "key, -1, 2, x.shape": "truncated_normal",
    "key, 10, abs(u)": "binomial",
    "key, s[0], s": "multivariate_normal",
    "key, 3": "orthogonal ball split fold_in",
}


def arrays(seed):
    draw = np.random.default_rng(seed)
    shape = tuple(draw.integers(3, 7, size=2))

    def normal(*size):
        return draw.normal(size=size).astype(np.float32)

    square = normal(shape[0], shape[0])
    return {
        "x": normal(*shape),
        "y": normal(*shape),
        "v": normal(shape[0] + 2),
        "w": normal(shape[0] + 2),
        "p": abs(normal(*shape)) + np.float32(0.5),
        "u": np.float32(0.9) * np.tanh(normal(*shape)),
        "z": normal(*shape) + 1j * normal(*shape),
        "s": square @ square.T + shape[0] * np.eye(shape[0], dtype=np.float32),
        "i": draw.integers(0, 9, size=shape, dtype=np.int32),
        "j": draw.integers(1, 5, size=shape, dtype=np.int32),
    }


def catalogue():
    """Each call as Python source."""
    tables = {"jnp": NUMPY, "lax": LAX, "scipy": SCIPY, "random": RANDOM}
    return [
        f"{module}.{name}({arguments})"
        for module, table in tables.items()
        for arguments, names in table.items()
        for name in names.split()
    ]


def sample(seed, count):
    return choosing.Random(seed).sample(catalogue(), count)


def as_function(call):
    """A function of the arrays and a key, which gives a list of plain arrays."""

    def function(named):
        results = eval(call, {"jnp": jnp, "lax": lax, "scipy": scipy, "random": random, "np": np} | named)
        is_key = lambda array: jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        return [random.key_data(array) if is_key(array) else array for array in jax.tree.leaves(results)]

    return function
