"""A tree of arrays as a version: named tensors, and JSON that says how they are nested.

The JSON is a stored format, which `docs/names.md` gives. It names no class, so nothing in it is ever run.
"""

import collections
import importlib
import importlib.util
import json
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _arrays, _kinds, _leaves
from ._arrays import Array
from ._buffer import Buffer
from ._errors import Error, InvalidArgumentError

FORMAT = 1
# NumPy's name for a type, dimensions and bytes. NumPy itself lacks some of PyTorch's types.
Block: TypeAlias = tuple[str, list[int], Array]


def _fields(node: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]] | None:
    """The children of a named tuple or of a node that JAX knows, and a function that makes one with other children."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node)), lambda children: type(node)(*children)
    if "jax" not in sys.modules or node is None or isinstance(node, dict | list | tuple):
        return None
    pairs, shape = sys.modules["jax"].tree.flatten_with_path(node, is_leaf=lambda it: it is not node)
    if len(pairs) == 1 and pairs[0][1] is node:
        return None
    keys = (getattr(key, "name", getattr(key, "key", number)) for number, ((key,), _) in enumerate(pairs))
    return dict(zip(keys, (child for _, child in pairs))), shape.unflatten


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}

    def encode(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, float) and not isinstance(value, np.generic) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str) and not isinstance(value, np.number):
            return value
        if node := self._encode_array(value, ".".join(path) or "value"):
            return node
        fields = _fields(value)
        if fields or isinstance(value, Mapping):
            items = (fields[0] if fields else value).items()
            node = {
                "dict": [[self._encode_key(key), self.encode(it, (*path, str(key)))] for key, it in items]
            }
            if isinstance(value, collections.Counter):
                node["counter"] = True
            if isinstance(value, collections.OrderedDict):
                # PyTorch keeps the versions of a module's layers there.
                node["ordered"] = self.encode(getattr(value, "_metadata", None), (*path, "_metadata"))
            return node
        if isinstance(value, list | tuple):
            children = [self.encode(child, (*path, str(index))) for index, child in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": children}
        advice = "publish its state_dict()" if hasattr(value, "state_dict") else "nothing is pickled"
        raise InvalidArgumentError(
            f"{'.'.join(path) or 'the tree'} is a {type(value).__name__}, but a version holds arrays, ints, floats, "
            f"text and containers of those; {advice}"
        )

    def _encode_key(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return {"tuple": list(map(self._encode_key, key))}
        if key is not None and not isinstance(key, int | float | str):
            raise InvalidArgumentError(
                f"a key is a {type(key).__name__}, but must be a str, an int, a float or a tuple"
            )
        return key

    def _encode_array(self, value: Any, name: str) -> dict[str, Any] | None:
        source: Any
        node: dict[str, Any]
        if isinstance(value, Buffer):
            source, key_type = value._native, value._key_type
            node = {"kind": "numpy"} if key_type is None else {"kind": "key", "impl": key_type._impl.name}
        else:
            try:
                is_plain = isinstance(value, np.ndarray) and value.dtype.kind != "O"
                described = _leaves.describe(_arrays.readable(value) if is_plain else value)
            except (TypeError, InvalidArgumentError) as cause:
                raise InvalidArgumentError(f"cannot publish {name}: {cause}") from None
            if not described:
                return None
            facts, data = described
            dtype = facts["dtype"] if facts["dtype"][0].isalpha() else np.dtype(facts["dtype"]).name
            source = dtype, list(facts["shape"]), data
            node = {key: facts[key] for key in ("kind", "impl") if key in facts}
        # Different paths, such as those of the keys 1 and "1", may give one name.
        while name in self.tensors:
            name += "_"
        self.tensors[name] = source
        return {"tensor": name} | node


def encode(tree: Any) -> tuple[str, dict[str, Any]]:
    """Returns the JSON, and for each tensor's name its native buffer or its block."""
    encoder = _Encoder()
    try:
        root = encoder.encode(tree, ())
    except RecursionError:
        raise InvalidArgumentError("the tree holds itself, or is nested too deeply") from None
    return json.dumps({"python_tree": FORMAT, "root": root}, separators=(",", ":")), encoder.tensors


def _array(node: dict[str, Any], source: Block | Buffer, like: Any) -> Any:
    kind = node["kind"]
    if isinstance(source, Buffer):
        if kind == "key":
            source._key_type = importlib.import_module("jax").random.key(0, impl=node["impl"]).dtype
        return source
    dtype, shape, data = source
    jax = sys.modules.get("jax")
    is_like_jax = jax and isinstance(like, jax.Array)
    if _kinds.is_tensor(like):
        kind = "torch"
    elif kind == "jax" or kind == "torch" and (like is not None or not importlib.util.find_spec("torch")):
        kind = "numpy"
    array = _leaves.rebuild(
        node | {"kind": kind, "dtype": dtype, "shape": shape, "is_weak": False}, data, None
    )
    if jax and is_like_jax:
        return jax.device_put(array, like.sharding if like.committed else None)
    return array.to(like.device) if _kinds.is_tensor(like) and not like.is_meta else array


def _decode(node: Any, tensors: Mapping[str, Block | Buffer], like: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if "float" in node:
        return float(node["float"])
    if "tensor" in node:
        return _array(node, tensors[node["tensor"]], like)
    if "dict" not in node:
        ((kind, nodes),) = node.items()
        likes = like if isinstance(like, list | tuple) and len(like) == len(nodes) else [None] * len(nodes)
        children = [_decode(child, tensors, one) for child, one in zip(nodes, likes)]
        return children if kind == "list" else tuple(children)
    fields = _fields(like)
    known = fields[0] if fields else like if isinstance(like, Mapping) else {}
    pairs = ((_decode(key, {}, None), child) for key, child in node["dict"])
    items = {key: _decode(child, tensors, known.get(key)) for key, child in pairs}
    if fields:
        if items.keys() != known.keys():
            raise InvalidArgumentError(
                f"like has a {type(like).__name__} with {list(known)}, where the version has {list(items)}"
            )
        return fields[1]([items[key] for key in known])
    if "ordered" not in node:
        return collections.Counter(items) if "counter" in node else items
    ordered: Any = collections.OrderedDict(items)
    if node["ordered"] is not None:
        ordered._metadata = _decode(node["ordered"], tensors, None)
    return ordered


def decode(text: str, tensors: Mapping[str, Block | Buffer], like: Any = None) -> Any:
    """The tree, with the classes and the kinds of array that `like` has. That of another client is a dict by name."""
    try:
        stored = json.loads(text)
        number, root = stored["python_tree"], stored["root"]
    except (ValueError, TypeError, KeyError, RecursionError):
        number, root = FORMAT, {"dict": [[name, {"tensor": name, "kind": "numpy"}] for name in tensors]}
    if number != FORMAT:
        raise Error(f"the version's tree has format {number}, and this release reads format {FORMAT}")
    try:
        return _decode(root, tensors, like)
    except InvalidArgumentError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as cause:
        raise Error(f"the version's tree does not fit its tensors: {cause!r}") from cause
