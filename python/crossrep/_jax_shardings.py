"""Converts between JAX's shardings and the tilings of buffers."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from ._buffer import Buffer
from ._errors import InvalidArgumentError

# A mesh, and for each dimension the axes that cut it.
Cuts: TypeAlias = tuple[list[int], list[list[int]]]
UNCUT: Cuts = ([], [])


def cuts_of(sharding: jax.sharding.Sharding, shape: tuple[int, ...], devices: Sequence[Any]) -> Cuts:
    """Describes a sharding as a mesh of `devices` in row-major order, and the mesh axes that cut each dimension."""
    places = sharding.devices_indices_map(shape)
    origins = np.array([[part.start or 0 for part in places[device]] for device in devices], dtype=np.int64)
    mesh: list[int] = []
    steps: list[Any] = []
    # Each turn finds the innermost axis that is left: the longest run of devices whose tiles are evenly spaced.
    while len(origins) > 1:
        step = origins[1] - origins[0]
        for size in (size for size in range(len(origins), 1, -1) if len(origins) % size == 0):
            rows = origins.reshape(len(origins) // size, size, len(shape))
            if (np.diff(rows, axis=1) == step).all() and np.count_nonzero(step) <= 1 and (step >= 0).all():
                break
        else:
            raise InvalidArgumentError(f"{sharding} does not cut its array along the axes of a mesh")
        origins, mesh, steps = rows[:, 0], [size, *mesh], [step, *steps]
    axes = sorted(range(len(mesh)), key=lambda axis: -steps[axis].sum())
    return mesh, [[axis for axis in axes if steps[axis][dimension]] for dimension in range(len(shape))]


def _prime_factors(number: int) -> list[int]:
    least = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if least is None else [least, *_prime_factors(number // least)]


def _on_finest_mesh(cuts: Cuts) -> Cuts:
    """The same cuts on a mesh whose axes have prime sizes, which arrays that are cut in other ways can share."""
    factors = [_prime_factors(size) for size in cuts[0]]
    starts = np.cumsum([0, *map(len, factors)]).tolist()
    axes = [[fine for axis in axes for fine in range(starts[axis], starts[axis + 1])] for axes in cuts[1]]
    return [factor for each in factors for factor in each], axes


def shardings_of(buffers: Sequence[Buffer]) -> dict[int, jax.sharding.Sharding]:
    """For the `id` of each buffer that is spread over several devices, its sharding. They are all on one mesh."""
    tilings = [(buffer, buffer._native.tiling()) for buffer in buffers]
    spread = [
        (buffer, tiling[0], _on_finest_mesh(tiling[1]))
        for buffer, tiling in tilings
        if tiling and tiling[0] > 1
    ]
    if not spread:
        return {}
    _, count, (sizes, _) = max(spread, key=lambda it: (bool(it[2][0]), math.prod(it[0].shape)))
    names = [f"axis_{axis}" for axis in range(len(sizes) or 1)]
    mesh = jax.sharding.AbstractMesh(tuple(sizes or [count]), tuple(names))

    def sharding(cuts: Cuts) -> jax.sharding.Sharding:
        # A run joins an array that is cut on another mesh.
        axes = cuts[1] if cuts[0] == sizes else []
        return jax.NamedSharding(mesh, jax.P(*(tuple(names[axis] for axis in each) or None for each in axes)))

    return {id(buffer): sharding(cuts) for buffer, _, cuts in spread}
