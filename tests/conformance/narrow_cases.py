"""The types of 8 bits and fewer, random bits, and the other ops that few programs have."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from jaxlib import _hlo

INTEGERS = ["int4", "uint4", "int2", "uint2"]
FLOATS = [
    *(
        f"float8_{name}"
        for name in ("e5m2", "e4m3fn", "e4m3", "e3m4", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz", "e8m0fnu")
    ),
    "float4_e2m1fn",
]


def narrow_integers(corpus, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    limits = ml_dtypes.iinfo(dtype)
    every = np.arange(limits.min, limits.max + 1)

    def arithmetic(integers, floats):
        x, y = jnp.meshgrid(integers.astype(dtype), jnp.asarray(every, dtype))
        ops = [lax.add, lax.sub, lax.mul, lax.max, lax.bitwise_xor, lax.lt]
        ops += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
        results = [*(op(x, y) for op in ops), lax.neg(x), lax.bitwise_not(x), floats.astype(dtype)]
        # XLA's sort of two bits gives wrong answers.
        results += [lax.reduce_max(y, (0,)), *([lax.sort(x[0])] if limits.bits > 2 else [])]
        return [it.astype(np.int8) for it in results]

    floats = np.float32([-100, -8.5, -1.9, -0.5, 0.9, 1.5, 7.9, 15.5, 300, np.inf, np.nan])
    arguments = [np.int8([*every, -128, 17, 127]), floats]
    corpus.add_lowered(f"local/type-{name}", arithmetic, arguments, 0, whole=False)


def narrow_floats(corpus, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    values = np.unique(codes.astype(np.float64))
    values = values[np.isfinite(values) & ((values == 0) | (abs(values) > 1e-37)) & (abs(values) < 1e38)]
    ties = (values[1:] + values[:-1]) / 2
    ends = [values[-1] * 1.01, values[-1] * 1.3, 1e-9, -1e-9, -0.0, np.inf, -np.inf]

    def arithmetic(wide):
        x = wide.astype(dtype)
        a, b = jnp.asarray(values[::3], dtype), x[: len(values) : 3][::-1]
        results = x, a + b, a * b, lax.max(a, b), a < b, lax.abs(a)
        return [it.astype(np.float32) for it in results]

    arguments = [np.float32([*values, *ties, *ties * 1.001, *ends])]
    # By default XLA skips a rounding where it widens the result again.
    exact = {"xla_allow_excess_precision": False}
    corpus.add_lowered(f"local/type-{name}", arithmetic, arguments, 0, whole=False, compiler_options=exact)


def odd_ops(corpus):
    def odd(x, codes):
        z = lax.complex(x[:, None] + 0 * x[:4], x[::-1, None][:4].T + 0 * x[:, None])
        extremes = [part(op(z, z[::-1])) for op in (lax.min, lax.max) for part in (lax.real, lax.imag)]
        eights = [lax.bitcast_convert_type(codes, it) for it in (jnp.float8_e5m2, jnp.float8_e4m3fn)]
        reduced = [lax.reduce_precision(it, 3, 1).astype(np.float32) for it in eights[:1]]
        nibbles = lax.bitcast_convert_type(codes, jnp.int4)
        return (
            extremes,
            reduced,
            nibbles.astype(np.int8),
            lax.bitcast_convert_type(nibbles[:, ::-1], np.uint8),
        )

    arguments = [np.float32([1, -2, 1, 0, 3, 1]), np.arange(0, 124, 3, dtype=np.uint8)]
    corpus.add_lowered("local/complex-extremes-and-narrow-bits", odd, arguments, 0, whole=False)


def random_bits(corpus):
    def bits(state):
        algorithms = (
            lax.RandomAlgorithm.RNG_PHILOX,
            lax.RandomAlgorithm.RNG_THREE_FRY,
            lax.RandomAlgorithm.RNG_DEFAULT,
        )
        kinds = [
            ((), "u4"),
            ((7,), "u4"),
            ((3, 5), "u4"),
            ((3, 4, 2), "u4"),
            ((5,), "u8"),
            ((3, 3), "u1"),
            ((6,), "u2"),
        ]
        return [lax.rng_bit_generator(state, shape, dtype, it) for it in algorithms for shape, dtype in kinds]

    with jax.enable_x64():
        # The counter is about to carry.
        corpus.add_lowered(
            "local/random-bits", bits, [np.uint64([0x123456789ABCDEF, 2**64 - 2])], 0, whole=False
        )


def add_text(corpus, name, text, arguments, results, oracle):
    proto = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    corpus.add(
        name, text, arguments, [np.asarray(it)[None] for it in results], proto, oracle=oracle, tolerance=1e-5
    )


def ragged_dots(corpus, rng):
    """JAX expands a ragged dot for a CPU, so the answers are XLA's for that expansion."""
    text = """HloModule ragged

ENTRY main {
  left = f32[7,3] parameter(0)
  right = f32[4,3,2] parameter(1)
  other = f32[7,2] parameter(2)
  sizes = s32[4] parameter(3)
  rows = f32[7,2] ragged-dot(left, right, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}
  sums = f32[4,3,2] ragged-dot(left, other, sizes), lhs_contracting_dims={0}, rhs_contracting_dims={0}, lhs_ragged_dims={0}
  ROOT both = (f32[7,2], f32[4,3,2]) tuple(rows, sums)
}
"""
    left, right, other = (np.float32(rng.normal(size=shape)) for shape in [(7, 3), (4, 3, 2), (7, 2)])
    sizes = np.int32([2, 0, 3, 1])
    summed = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    results = lax.ragged_dot(left, right, sizes), lax.ragged_dot_general(left, other, sizes, summed)
    add_text(corpus, "local/ragged-dot", text, [left, right, other, sizes], results, "xla")


def scans(corpus, rng):
    """The answers are XLA's for the same scan as a loop."""
    text = """HloModule scans

step {
  x = f32[3] parameter(0)
  carry = f32[3] parameter(1)
  output = f32[3] multiply(x, carry)
  next = f32[3] subtract(x, carry)
  ROOT both = (f32[3], f32[3]) tuple(output, next)
}

ENTRY main {
  x = f32[3,5] parameter(0)
  first = f32[3] parameter(1)
  ROOT scan = (f32[3,5], f32[3]) scan(x, first), dimensions={1}, num_carries=1, is_reverse=REVERSE, to_apply=step
}
"""
    x, first = np.float32(rng.normal(size=(3, 5))), np.float32(rng.normal(size=3))
    for reverse in False, True:
        last, outputs = lax.scan(lambda carry, x: (x - carry, x * carry), first, x.T, reverse=reverse)
        name, written = "backward" if reverse else "forward", text.replace("REVERSE", str(reverse).lower())
        add_text(corpus, f"local/scan-{name}", written, [x, first], [outputs.T, last], "xla")


def add_all(corpus, seed):
    rng = np.random.default_rng(seed)
    for name in INTEGERS:
        narrow_integers(corpus, name)
    for name in FLOATS:
        narrow_floats(corpus, name)
    odd_ops(corpus)
    random_bits(corpus)
    ragged_dots(corpus, rng)
    scans(corpus, rng)
