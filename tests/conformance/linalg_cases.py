"""Factorisations, solves and Fourier transforms.

A factorisation that is unique, given LAPACK's signs, is compared as it is. Any other is multiplied out again in the
program, so that its residual is what is compared.
"""

import jax
import jax.numpy as jnp
import numpy as np
from corpus import run_on_xla
from jax import lax
from jax.lax import linalg
from jaxlib import _hlo

TYPES = {"f32": np.float32, "f64": np.float64, "c64": np.complex64, "c128": np.complex128}


def adjoint(a):
    return jnp.conj(jnp.swapaxes(a, -1, -2))


def add(corpus, name, function, arrays, kind, is_compiled=False):
    """Tensor files hold no c128, so complex numbers go in and come out as their two parts."""
    dtype = np.dtype(TYPES[kind])
    real = np.finfo(dtype).dtype

    def on_parts(*parts):
        given = [lax.complex(part[0], part[1]) if dtype.kind == "c" else part for part in parts]
        results = jax.tree.leaves(function(*given))
        return [jnp.stack([it.real, it.imag]) if jnp.iscomplexobj(it) else it for it in results]

    arguments = [
        (np.stack([it.real, it.imag]) if dtype.kind == "c" else it.real).astype(real) for it in arrays
    ]
    tolerance = 3e-4 if real == np.float32 else 1e-11
    with jax.enable_x64(real == np.float64):
        corpus.add_lowered(f"local/{name}-{kind}", on_parts, arguments, tolerance, whole=False)
        if is_compiled:
            corpus.add_compiled(f"compiled/{name}-{kind}", on_parts, arguments, tolerance)


def unique_factors(square, tall):
    positive = square @ adjoint(square) + jnp.eye(square.shape[-1])
    reflectors, scales = linalg.geqrf(tall) if hasattr(linalg, "geqrf") else jax._src.lax.linalg.geqrf(tall)
    return (
        linalg.cholesky(positive),
        [linalg.lu(it) for it in (square, tall, adjoint(tall))],
        [linalg.qr(it, full_matrices=full) for it in (tall, adjoint(tall)) for full in (False, True)],
        linalg.qr(tall, pivoting=True),
        linalg.hessenberg(square),
        [linalg.tridiagonal(positive / 8, lower=lower) for lower in (False, True)],
        [
            linalg.ormqr(reflectors, scales, tall if left else adjoint(tall), left=left, transpose=transpose)
            for left in (False, True)
            for transpose in (False, True)
            if hasattr(linalg, "ormqr")
        ],
    )


def solves(square, tall):
    a, b = square / 4 + 2 * jnp.eye(square.shape[-1]), square[..., :2]
    triangular = [
        linalg.triangular_solve(
            a,
            b if left else adjoint(b),
            left_side=left,
            lower=lower,
            transpose_a=way > 0,
            conjugate_a=way > 1,
            unit_diagonal=left == lower,
        )
        for left in (False, True)
        for lower in (False, True)
        for way in range(3)
    ]
    below, above = a[..., 0, :].at[..., 0].set(0), a[..., 2, :].at[..., -1].set(0)
    # Rows must be swapped, since the subdiagonal is the largest.
    return triangular, linalg.tridiagonal_solve(
        below * 4 + (below != 0), a[..., 1, :] + 1, above + (above != 0), b
    )


def residuals(square, tall):
    results = []
    for matrix in tall, adjoint(tall):
        for full in False, True:
            u, s, vt = linalg.svd(matrix, full_matrices=full)
            k = s.shape[-1]
            results += [s, (u[..., :k] * s[..., None, :]) @ vt[..., :k, :], adjoint(u) @ u, vt @ adjoint(vt)]
    results.append(linalg.svd(tall, compute_uv=False))
    for lower in False, True:
        v, w = linalg.eigh(square, lower=lower, symmetrize_input=False)
        results += [w, (v * w[..., None, :]) @ adjoint(v), adjoint(v) @ v]
    w, left, right = linalg.eig(square, compute_left_eigenvectors=True)
    results += [
        square @ right - right * w[..., None, :],
        adjoint(left) @ square - w[..., None] * adjoint(left),
    ]
    results += [jnp.sort(w.real), jnp.sort(w.imag), jnp.linalg.norm(right, axis=-2)]
    t, z = linalg.schur(square)
    return [*results, z @ t @ adjoint(z), adjoint(z) @ z, jnp.tril(t, -1 if jnp.iscomplexobj(t) else -2)]


def failures(a):
    """The matrices are not positive definite, singular, all zeros, and not finite."""
    finite = a[:3]
    return (
        linalg.cholesky(a),
        linalg.lu(finite),
        jnp.isfinite(jnp.linalg.inv(a[1:])).all((1, 2)),
        jnp.linalg.slogdet(finite),
        linalg.qr(a[2]),
        jnp.linalg.svdvals(a),
        jnp.linalg.eigvalsh(finite),
        jnp.isnan(jnp.linalg.eigvals(a)),
    )


def transforms(x, odd):
    return [
        *(transform(it) for transform in (jnp.fft.fft, jnp.fft.ifft) for it in (x, odd, odd[:1])),
        jnp.fft.fftn(x),
        jnp.fft.ifft2(x, axes=(0, 2)),
        *(jnp.fft.rfftn(it.real) for it in (x, odd, x[..., :3], odd[:1])),
        # These inputs are not the transforms of real numbers.
        *(jnp.fft.irfft(odd, length) for length in (1, 6, 7, 37)),
        jnp.fft.irfftn(x),
    ]


def ops_of_hlo(corpus, rng):
    """JAX does not write these for a CPU."""
    lines = [
        "a = f32[2,4,4] parameter(0)",
        "b = f32[2,4,3] parameter(1)",
        "rows = s32[2,4,4] iota(), iota_dimension=1",
        "columns = s32[2,4,4] iota(), iota_dimension=2",
        "is_lower = pred[2,4,4] compare(rows, columns), direction=GE",
        "l = f32[2,4,4] cholesky(a), lower=true",
        "u = f32[2,4,4] cholesky(a)",
        "both = f32[2,4,4] select(is_lower, l, u)",
        "x = f32[2,4,3] triangular-solve(a, b), left_side=true, lower=true, transpose_a=NO_TRANSPOSE",
        "y = f32[2,4,3] triangular-solve(a, b), left_side=true, unit_diagonal=true, transpose_a=ADJOINT",
        "z = f32[2,4,4] triangular-solve(a, both), lower=true, transpose_a=TRANSPOSE",
        "ROOT all = tuple(both, x, y, z)",
    ]
    text = "HloModule solves\n\nENTRY main {\n  " + "\n  ".join(lines) + "\n}\n"
    a = rng.normal(size=(2, 4, 4)) / 2
    arguments = [np.float32(a @ a.swapaxes(1, 2) + np.eye(4)), np.float32(rng.normal(size=(2, 4, 3)))]
    results = run_on_xla(text, 1, 1, [it[None] for it in arguments])
    proto = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    corpus.add(
        "local/cholesky-and-triangular-solve", text, arguments, results, proto, oracle="xla", tolerance=1e-5
    )


def add_all(corpus, seed):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=shape) + 1j * rng.normal(size=shape)

    for kind in TYPES:
        # The batch is in one case, and in another the sizes at which the kernels start to work in blocks.
        batch, size = {"f32": ((2, 1), 5), "f64": ((), 18), "c64": ((2,), 4), "c128": ((), 3)}[kind]
        matrices = [normal(*batch, size, size), normal(*batch, size + 2, size - 1)]
        add(corpus, "factors", unique_factors, matrices, kind, is_compiled=kind == "f32")
        add(corpus, "solves", solves, matrices, kind)
        add(corpus, "residuals", residuals, matrices, kind)
        add(corpus, "fourier", transforms, [normal(2, 3, 4), normal(19)], kind, is_compiled=kind == "c64")
    one = [normal(3, 1, 1), normal(3, 1, 1)]
    add(corpus, "residuals-of-one-element", residuals, one, "c64")
    cycle = np.roll(np.eye(6), 1, axis=0)
    add(corpus, "residuals-of-a-cycle", residuals, [cycle, np.ones((6, 4))], "f32")
    singular = [[1, 2, 4], [2, 4, 8], [4, 8, 16]]
    bad = np.array([np.diag([1.0, -1, 2]), singular, np.zeros((3, 3)), np.full((3, 3), np.nan)])
    add(corpus, "failed-factorisations", failures, [bad], "f32")
    ops_of_hlo(corpus, rng)
