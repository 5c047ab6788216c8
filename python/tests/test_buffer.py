"""A `Buffer` as a Python value, with a JAX array as the oracle."""

import operator

import crossrep
import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("error")]

VALUES = {
    "false": np.False_,
    "zero": np.float32(0),
    "tenth": np.float32(0.1),
    "nan": np.float32("nan"),
    "bfloat16": np.array(0.1, jnp.bfloat16),
    "integer": np.int32(3),
    "byte": np.uint8(255),
    "unsigned": np.uint32(2**32 - 1),
    "nibble": np.array(-1, jnp.int4),
    "complex": np.complex64(1 - 2j),
    "one element": np.float32([0]),
    "no element": np.float32([]),
    "matrix": np.float32([[0.1, 3, -1], [0, 0.1, 7]]),
}
CONVERSIONS = [
    *(bool, float, int, complex, operator.index, len, str, hash),
    *(operator.methodcaller("item"), operator.methodcaller("item", 1), operator.methodcaller("tolist")),
    *("{}".format, "{:.3f}".format, "{:4d}".format),
]
RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture(scope="module")
def buffers():
    return crossrep.Client().compile(lambda values: values, VALUES).resident(VALUES)


def outcome(function, *arguments):
    """What a call returns, as text that shows its type, or else the class of its error."""
    try:
        result = function(*arguments)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        return type(error)
    return repr(np.asarray(result) if hasattr(result, "dtype") else result)


@pytest.mark.parametrize("name", VALUES)
def test_conversions_are_those_of_a_jax_array(buffers, name):
    for convert in CONVERSIONS:
        assert outcome(convert, buffers[name]) == outcome(convert, jnp.asarray(VALUES[name])), convert


@pytest.mark.parametrize("name", ["tenth", "bfloat16", "integer", "matrix"])
def test_comparisons_are_those_of_a_jax_array(buffers, name):
    buffer, array = buffers[name], jnp.asarray(VALUES[name])
    for relation in RELATIONS:
        for other in 0.1, 3, np.float64(0.1), np.array([0.1, 3, 0]), jnp.float32(3), None, [3]:
            assert outcome(relation, buffer, other) == outcome(relation, array, other), (relation, other)
            assert outcome(relation, other, buffer) == outcome(relation, other, array), (relation, other)
        for other in "tenth", "nan":
            assert outcome(relation, buffer, buffers[other]) == outcome(relation, array, VALUES[other])


@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize("name", ["false", "integer", "byte", "unsigned", "nibble"])
def test_integers_that_do_not_fit_are_treated_as_by_a_jax_array(buffers, name, has_x64):
    buffer, array = buffers[name], jnp.asarray(VALUES[name])
    with jax.enable_x64(has_x64):
        for relation in RELATIONS:
            for other in -1, 2, 300, 2**32 - 1, 2**40, np.int32(-1), np.int8([-1, 3]), np.int64(2**32 + 3):
                assert outcome(relation, buffer, other) == outcome(relation, array, other), (relation, other)
        for digits in [] if name == "false" else [None, 1]:
            assert outcome(round, buffer, digits) == outcome(round, array, digits), digits


@pytest.mark.parametrize("name", ["tenth", "integer", "matrix"])
def test_rounding_is_that_of_a_jax_array(buffers, name):
    for digits in [None, 0, 2]:
        expected = np.asarray(round(jnp.asarray(VALUES[name]), digits))
        rounded = round(buffers[name], digits)
        assert (rounded.dtype, rounded.shape) == (expected.dtype, expected.shape)
        # XLA multiplies by 0.01 where NumPy divides by 100, which may change the last bit.
        np.testing.assert_allclose(rounded, expected, rtol=2e-7)


def test_a_loop_ends_on_a_resident_flag():
    weight, done, steps = np.float32(1), False, 0
    halve = crossrep.Client().compile(lambda weight: (weight / 2, weight / 2 < 1e-3), weight)
    while not done:
        (weight, done), steps = halve.resident(weight), steps + 1
    assert steps == 10


def test_a_value_for_each_of_several_devices_is_no_scalar():
    client, text = crossrep.Client(), "ENTRY e { id = u32[] replica-id() }"
    [alone], [several] = (client.load(text, replicas=count).resident() for count in (1, 2))
    assert (bool(alone), int(alone), f"{alone:.1f}") == (False, 0, "0.0")
    assert (several == 1).tolist() == [False, True]
    with pytest.raises(ValueError, match="with 2 elements is ambiguous"):
        bool(several)
    with pytest.raises(TypeError, match="a value for each of 2 devices"):
        float(several)


def test_a_buffer_of_64_bits_is_compared_in_64_bits():
    [tenth] = crossrep.Client().load("ENTRY e { x = f64[] constant(0.1) }").resident()
    assert tenth == 0.1 and tenth != 0.1 + 1e-12
