"""A job's state as JSON and blocks of bytes, so that nothing which is received or read needs to be unpickled.

A snapshot names no class. Objects, named tuples and JAX's nodes are rebuilt from the receiver's own.
"""

import collections
import dataclasses
import json
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _kinds, _leaves, _native
from .._arrays import Array
from .._errors import Error, InvalidArgumentError

FORMAT = 1
_DICTS: dict[str, Any] = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


@dataclasses.dataclass
class Snapshot:
    layout: bytes
    """JSON with the format, the step, the tree, the size of each block, and any id of the job."""
    blocks: list[Array]

    def digest(self) -> bytes:
        return _native.digest([np.frombuffer(self.layout, np.uint8), *self.blocks])

    def job_id(self) -> int:
        """0 for a state that names no job."""
        return int(read_layout(self.layout).get("job", 0))

    def copy(self) -> "Snapshot":
        return Snapshot(self.layout, [block.copy() for block in self.blocks])


def _load_torch_state(owner: Any, state: Any) -> None:
    torch = sys.modules.get("torch")
    if _is_module(owner):
        # It tells each layer that the state is of its own version.
        state._metadata = getattr(owner.state_dict(), "_metadata", None)
    with warnings.catch_warnings():
        # It warns of the cast that is undone below.
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts", FutureWarning)
        owner.load_state_dict(state)
    if torch and isinstance(owner, torch.optim.Optimizer):
        # PyTorch casts an optimizer's state to its parameter's type, which would round one that is kept wider.
        for group, saved in zip(owner.param_groups, state["param_groups"]):
            for parameter, number in zip(group["params"], saved["params"]):
                for key, value in state["state"].get(number, {}).items():
                    if _kinds.is_tensor(value) and value.dtype != owner.state[parameter][key].dtype:
                        owner.state[parameter][key] = value.to(parameter.device)


def _accessors(owner: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """The functions that get and set an object's state, if it has any."""
    if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
        return owner.state_dict, lambda state: _load_torch_state(owner, state)
    if isinstance(owner, np.random.Generator):
        generator = owner.bit_generator
        return lambda: generator.state, lambda state: setattr(generator, "state", state)
    if isinstance(owner, random.Random):
        return owner.getstate, owner.setstate
    if hasattr(owner, "get_state") and hasattr(owner, "set_state"):
        return owner.get_state, owner.set_state
    return None


def _branches(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a named tuple or of a node that JAX knows, and a function that makes one with other children."""
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return list(node), node._make
    if "jax" in sys.modules and not isinstance(node, dict | list | tuple):
        children, shape = sys.modules["jax"].tree.flatten(node, is_leaf=lambda it: it is not node)
        if node is not None and not (len(children) == 1 and children[0] is node):
            return children, shape.unflatten
    return None


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


class _Encoder:
    def __init__(self) -> None:
        self.blocks: list[Array] = []
        # The arrays that can be changed in place, by their identity, each with its node. One in two places stays one.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def encode(self, value: Any, path: str, is_sorted: bool = False) -> Any:
        """`is_sorted` is for the dicts of an object's state, whose order may change when that is loaded."""

        def each(children: Any) -> list[Any]:
            return [self.encode(child, f"{path}[{index}]", is_sorted) for index, child in enumerate(children)]

        if value is None or type(value) in (bool, int, float, str):
            return value
        if _kinds.is_tensor(value) and value.is_sparse:
            parts = each([value._indices(), value._values()])
            return {"sparse": parts, "shape": value.shape, "is_coalesced": value.is_coalesced()}
        may_be_shared = not is_sorted and (isinstance(value, np.ndarray) or _kinds.is_tensor(value))
        if may_be_shared and id(value) in self._seen:
            return self._seen[id(value)][1]
        try:
            leaf = _leaves.describe(value)
        except TypeError as cause:
            raise InvalidArgumentError(f"{path} is {cause}, which cannot be sent to other members") from None
        if leaf:
            self.blocks.append(leaf[1])
            node = leaf[0] | {"block": len(self.blocks) - 1}
            if may_be_shared:
                self._seen[id(value)] = value, node
            return node
        if accessors := _accessors(value):
            trained = [it.requires_grad for it in value.parameters()] if _is_module(value) else []
            return {"object": self.encode(accessors[0](), path, True), "trained": trained}
        if isinstance(value, dict):
            keys = sorted(value, key=repr) if is_sorted else value
            items = [
                [self.encode(it, path), self.encode(value[it], f"{path}[{it!r}]", is_sorted)] for it in keys
            ]
            return {
                "dict": items,
                "class": type(value).__name__ if type(value) in _DICTS.values() else "dict",
            }
        if branches := _branches(value):
            return {"node": each(branches[0])}
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {name: each(sorted(value, key=repr) if kind is set else value)}
        raise InvalidArgumentError(
            f"{path} is a {type(value).__name__}, which cannot be sent to other members; a state holds arrays, "
            "numbers, text, containers of those, and objects with state_dict and load_state_dict"
        )


@dataclasses.dataclass
class _Decoder:
    blocks: list[Array]
    # False within an object's state, which only the object itself may take in.
    is_in_place: bool = True
    # The array that each block has become, and the identities of those.
    arrays: dict[int, Any] = dataclasses.field(default_factory=dict)
    filled: set[int] = dataclasses.field(default_factory=set)

    def each(self, nodes: list[Any], own: Any, path: str) -> list[Any]:
        owns = own if isinstance(own, list | tuple) and len(own) == len(nodes) else [None] * len(nodes)
        return [
            self.decode(node, one, f"{path}[{index}]") for index, (node, one) in enumerate(zip(nodes, owns))
        ]

    def decode(self, node: Any, own: Any, path: str) -> Any:
        """The value of a node. `own` is what the receiver has in its place."""
        if not isinstance(node, dict):
            return node
        if node.get("block") in self.arrays:
            return self.arrays[node["block"]]
        if "block" in node:
            # The receiver may have one array in two places that the job has since given different ones.
            may_fill = self.is_in_place and id(own) not in self.filled
            array = _leaves.rebuild(node, self.blocks[node["block"]], own if may_fill else None)
            self.arrays[node["block"]] = array
            self.filled.add(id(array))
            return array
        if "sparse" in node:
            parts = self.each(node["sparse"], None, path)
            options = {"is_coalesced": node["is_coalesced"], "check_invariants": True}
            return sys.modules["torch"].sparse_coo_tensor(*parts, node["shape"], **options)
        if "object" in node:
            return self.decode_object(node, own, path)
        if "dict" in node:
            return self.decode_dict(node, own, path)
        if "node" in node:
            branches = _branches(own)
            if not branches or len(branches[0]) != len(node["node"]):
                raise InvalidArgumentError(f"{path} is not built as it is in the job's state")
            return branches[1](self.each(node["node"], branches[0], path))
        ((name, children),) = node.items()
        values = _COLLECTIONS[name](self.each(children, own, path))
        if self.is_in_place and name == "list" and type(own) is list:
            own[:] = values
            return own
        return values

    def decode_object(self, node: Any, own: Any, path: str) -> Any:
        accessors = _accessors(own)
        if not accessors:
            raise InvalidArgumentError(
                f"{path} is an object in the job's state, but here it is {type(own).__name__}"
            )
        state = _Decoder(self.blocks, False).decode(node["object"], accessors[0](), path)
        try:
            accessors[1](state)
        except Exception as cause:
            raise InvalidArgumentError(f"{path} cannot take the job's state: {cause}") from cause
        for weight, is_trained in zip(own.parameters() if _is_module(own) else [], node["trained"]):
            weight.requires_grad_(is_trained)
        return own

    def decode_dict(self, node: dict[str, Any], own: Any, path: str) -> Any:
        known, items = own if isinstance(own, dict) else {}, {}
        for encoded_key, child in node["dict"]:
            key = self.decode(encoded_key, None, path)
            items[key] = self.decode(child, known.get(key), f"{path}[{key!r}]")
        rebuilt = own if self.is_in_place and own is known else _DICTS.get(node["class"], dict)()
        rebuilt.clear()
        for key, value in items.items():
            rebuilt[key] = value
        return rebuilt


def take(step: int, trees: dict[str, dict[Any, Any]], job_id: int = 0) -> Snapshot:
    """The blocks may be the state's own memory, so they change with it."""
    encoder = _Encoder()
    encoded = {name: encoder.encode(tree, name) for name, tree in trees.items()}
    sizes = [block.size for block in encoder.blocks]
    layout = {"format": FORMAT, "step": step, "trees": encoded, "blocks": sizes}
    if job_id:
        layout["job"] = job_id
    return Snapshot(json.dumps(layout).encode(), encoder.blocks)


def read_layout(layout: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(layout)
    if fields["format"] != FORMAT:
        raise Error(
            f"the state has format {fields['format']}, and this release of crossrep reads format {FORMAT}"
        )
    return fields


def restore(snapshot: Snapshot, trees: dict[str, dict[Any, Any]], may_be_partial: bool = False) -> int:
    """Loads a snapshot into the trees, which take its blocks, and returns its step.

    The trees must have all of the snapshot's keys, unless they `may_be_partial`, and no others.
    """
    layout, decoder = read_layout(snapshot.layout), _Decoder(snapshot.blocks)
    for name, tree in trees.items():
        nodes = {decoder.decode(key, None, name): node for key, node in layout["trees"][name]["dict"]}
        if tree.keys() - nodes.keys() or nodes.keys() - tree.keys() and not may_be_partial:
            raise InvalidArgumentError(
                f"this member's {name} has {list(tree)}, but the job's has {list(nodes)}"
            )
        for key in filter(tree.__contains__, nodes):
            value = decoder.decode(nodes[key], tree[key], f"{name}[{key!r}]")
            # The keys take the snapshot's order.
            del tree[key]
            tree[key] = value
    return int(layout["step"])
