"""Factorisations of the matrices that are hardest on them, checked by their residuals."""

import crossrep
import jax
import jax.numpy as jnp
import jax_harness  # noqa: F401  It sets up JAX's devices.
import numpy as np
import pytest
from jax.lax import linalg

# From 128 on, eigenvalues and singular values are found by dividing the matrix.
SIZE = 130
RANDOM = np.random.default_rng(0).normal(size=(SIZE, SIZE))
MATRICES = {
    "of rank one": np.ones((SIZE, SIZE)),
    "of rank two": np.add.outer(np.arange(SIZE), np.arange(SIZE)) % 2.0,
    "a projection": np.linalg.pinv(RANDOM[:64]) @ RANDOM[:64],
    "defective": np.eye(SIZE) + np.eye(SIZE, k=1),
    "nilpotent": np.eye(SIZE, k=-1),
    "zero": np.zeros((SIZE, SIZE)),
    "tiny": RANDOM * 1e-33,
    "huge": RANDOM * 1e30,
    "graded": RANDOM * np.logspace(0, -30, SIZE),
}


def factorizations(a):
    return (
        linalg.qr(a),
        linalg.qr(a, pivoting=True),
        linalg.schur(a),
        linalg.svd(a),
        linalg.eigh(a + a.conj().T),
        linalg.eig(a, compute_left_eigenvectors=True),
    )


def run(function, *arguments):
    return crossrep.Client().compile(function, *arguments)(*arguments)


@pytest.mark.parametrize(("size", "factor"), [(SIZE, np.float32(1)), (40, np.complex64(0.6 + 0.8j))])
@pytest.mark.parametrize("name", MATRICES)
def test_factors_are_unitary_and_give_the_matrix_back(name, size, factor):
    a = np.float32(MATRICES[name][:size, :size]) * factor
    results = jax.tree.map(
        lambda it: it if it.dtype.kind == "i" else it.astype(complex), run(factorizations, a)
    )
    (q, r), (pivoted_q, pivoted_r, order), (t, z), (u, s, vt), (v, w), (values, left, right) = results
    a = a.astype(complex)
    for unitary in q, pivoted_q, z, u, vt, v:
        assert abs(unitary.conj().T @ unitary - np.eye(size)).max() < 1e-4
    assert (np.diff(s.real) <= 0).all() and (np.diff(w.real) >= 0).all()
    assert np.allclose(np.linalg.norm([left, right], axis=1), 1)
    for one, other in [
        (q @ r, a),
        (pivoted_q @ pivoted_r, a[:, order]),
        (z @ t @ z.conj().T, a),
        (u * s @ vt, a),
        (v * w @ v.conj().T, a + a.conj().T),
        (a @ right, right * values),
        (left.conj().T @ a, values[:, None] * left.conj().T),
    ]:
        assert abs(one - other).max() <= 1e-4 * np.linalg.norm(a)


def test_singular_values_of_a_matrix_of_low_rank():
    found = run(jnp.linalg.svdvals, np.float32(np.add.outer(np.arange(200), np.arange(200)) % 2))
    assert np.allclose(found, [100, 100, *[0] * 198], atol=1e-3)


def test_singular_values_have_all_the_digits_of_their_type():
    expected = np.linalg.svd(np.float32(RANDOM).astype(float), compute_uv=False)
    for singular_values in jnp.linalg.svdvals, lambda a: jnp.linalg.svd(a)[:2]:
        found = jax.tree.leaves(run(singular_values, np.float32(RANDOM)))[-1]
        assert abs(found - expected).max() < 1e-6 * expected[0]


def test_eigenvalues_do_not_suffer_from_a_matrix_s_scaling_or_order():
    with jax.enable_x64():
        for roots in np.arange(1, 9) * 1e-3, np.arange(1, 9) * 1e3:
            found = run(lambda p: jnp.roots(p, strip_zeros=False), np.poly(roots))
            assert np.allclose(np.sort(found), roots, rtol=1e-9, atol=0)
        assert np.allclose(
            np.sort(run(jnp.linalg.eigvals, np.tril(RANDOM))), np.sort(np.diag(RANDOM)), rtol=1e-14
        )


def test_small_matrices_of_integers_have_their_eigenvectors():
    a = np.float32(np.random.default_rng(1).integers(-1, 2, (3000, 4, 4)))
    values, vectors = run(jnp.linalg.eig, a)
    assert abs(a @ vectors - vectors * values[:, None]).max() < 1e-5
