"""Programs from Flax, Optax, Equinox, Diffrax and NumPyro, on worker processes."""

import crossrep
import jax
import jax_harness  # noqa: F401  It sets up JAX's devices.
import numpy as np
import pytest
from library_programs import PROGRAMS
from numpy.testing import assert_allclose


@pytest.fixture(scope="module")
def client(server):
    return crossrep.Client(server)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_matches_jax(client, name):
    function, arguments = PROGRAMS[name]()
    jitted = jax.jit(function)
    ours, theirs = client.compile(jitted, *arguments)(*arguments), jitted(*arguments)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for one, other in zip(jax.tree.leaves(ours), map(np.asarray, jax.tree.leaves(theirs))):
        assert np.isfinite(other).all()
        assert_allclose(one, other, rtol=1e-4, atol=1e-6 + 1e-4 * abs(other).max(initial=0), strict=True)
