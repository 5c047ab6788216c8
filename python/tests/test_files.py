"""Programs and inputs in the forms in which people have them."""

import subprocess

import crossrep
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import CROSSREP
from jax_harness import GRID, on_grid

GRAPH = """computations {
  nodes { name: "x" parameter { number: 0 } shape { element_type: ELEMENT_TYPE_F32 dimensions: 2 } }
  nodes { name: "n" parameter { number: 1 } shape { element_type: ELEMENT_TYPE_S32 dimensions: 2 } }
  nodes { name: "both" inputs: ["x", "n"] tuple {} }
}"""
X, N = np.float32([0.5, 2]), np.int32([3, -4])
SHOWN = "out0 replica 0: f32[2] [0.5, 2] out1 replica 0: s32[2] [3, -4]"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "pair.pbtxt").write_text(GRAPH)
    for name, array in {"x": X, "n": N, "first": X, "a=b": N, "wide": [0.5, 2.0], "huge": [3, 2**40]}.items():
        np.save(tmp_path / f"{name}.npy", array)
    np.savez(tmp_path / "positional.npz", X, N)
    np.savez(tmp_path / "defaults.npz", x=[0.5, 2.0], n=[3, -4])
    np.savez(tmp_path / "single.npz", anything=N)

    def run(*inputs, flags=(), program="pair.pbtxt"):
        command = [CROSSREP, "run", program, *flags, *(f"--inputs={it}" for it in inputs)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
        return " ".join((done.stdout if done.returncode == 0 else done.stderr).split())

    return run


@pytest.mark.parametrize(
    "inputs",
    [
        "positional.npz",
        "n.npy x.npy",
        "first.npy a=b.npy",
        "n.npy first.npy",
        "n=a=b.npy arg0=first.npy",
        "x.npy n=single.npz",
    ],
)
def test_inputs_find_their_parameters(run, inputs):
    assert run(*inputs.split()) == SHOWN


def test_numpy_s_default_types_need_a_cast_that_loses_no_integer(run):
    assert "is f64[2], but must be f32[2]" in run("defaults.npz") and "--cast" in run("wide.npy", "n.npy")
    assert run("defaults.npz", flags=["--cast"]) == SHOWN
    assert "1099511627776, which s32 cannot hold" in run("x.npy", "huge.npy", flags=["--cast"])
    assert "0.5, which s32 cannot hold" in run("x.npy", "wide.npy", flags=["--cast"])


def test_an_input_that_is_twice_there_or_for_no_parameter_is_refused(run):
    assert "keep one" in run("positional.npz", "x.npy")
    assert 'no parameter "y"; it has "x", "n"' in run("y=x.npy")


def test_an_input_goes_by_the_name_of_a_jax_function_s_argument(tmp_path, run):
    module = jax.jit(lambda x, n: (x, n)).lower(X, N).compiler_ir("hlo").as_hlo_text()
    (tmp_path / "pair.hlo").write_text(module)
    assert run("n.npy", "x=first.npy", program="pair.hlo") == SHOWN


def model(params, x):
    return {"y": jnp.linalg.solve(params["w"], x)}


PARAMS = {"w": np.float32([[2, 0], [0, 4]])}


@pytest.mark.parametrize("form", ["text", "file", "file from Windows", "bytecode"])
def test_load_takes_stablehlo(tmp_path, form):
    source = jax.jit(model).lower(PARAMS, X).as_text()
    if form == "bytecode":
        source = jax.export.export(jax.jit(model))(PARAMS, X).mlir_module_serialized
    elif form != "text":
        (path := tmp_path / "model.mlir").write_text(
            source, "utf-8" if form == "file" else "utf-16", newline="\r\n"
        )
        source = path
    assert crossrep.Client().load(source)(PARAMS["w"], X)[0].tolist() == [[0.25, 0.5]]


def test_load_takes_a_file_of_jax_export_with_its_trees(tmp_path):
    data = jax.export.export(jax.jit(model))(PARAMS, X).serialize()
    (tmp_path / "model.bin").write_bytes(data)
    for source in data, tmp_path / "model.bin":
        assert crossrep.Client().load(source)(PARAMS, X)["y"].tolist() == [0.25, 0.5]
    with pytest.raises(crossrep.InvalidArgumentError, match="jax.export"):
        crossrep.Client().load(data[9:])


def test_load_takes_an_export_for_several_devices():
    x = np.arange(8, dtype=np.float32)
    spec = jax.P("data")
    for function in [
        jax.jit(
            jax.shard_map(
                lambda x: x - jax.lax.pmean(x.mean(), "data"), mesh=GRID, in_specs=spec, out_specs=spec
            )
        ),
        jax.jit(lambda x: x - x.mean(), in_shardings=on_grid("data")),
    ]:
        assert crossrep.Client().load(jax.export.export(function)(x).serialize())(x).tolist() == list(x - 3.5)


def test_errors_name_a_leaf_by_its_path_and_a_type_by_its_name():
    client = crossrep.Client()
    program = client.compile(model, PARAMS, X)
    with pytest.raises(
        crossrep.InvalidArgumentError, match=r"params\['w'\]: .* float32\[2, 2\], but got float32\[2\]"
    ):
        program({"w": X}, X)
    with pytest.raises(crossrep.InvalidArgumentError, match=r"params\['w'\] is missing"):
        program({"v": PARAMS["w"]}, X)
    with pytest.raises(crossrep.InvalidArgumentError, match="element type f6e2m3fn is not"):
        client.compile(lambda x: x.astype(jnp.float6_e2m3fn), X)
