"""Turns the collectives of a module into crossrep's custom calls. XLA has partitioned, fused and laid it out by then.

All processes must make their calls in one order, but XLA's runtime starts an op as soon as its buffers are ready. It ignores
control dependencies. So each call has a *token* as its last result, a small array that is the last operand of the next call.
A loop or a branch with collectives in it is wrapped in a `call`, which takes and gives a token too.
"""

import hashlib
import re
from collections.abc import Sequence

from ... import _native
from ..._errors import InvalidArgumentError
from . import _hooks, _packed, _reducers
from ._hlo import Computation, Instruction, InstructionField, Module, PairField, Shape
from ._protobuf import Message

# The name of the custom call, whose attributes `python/src/xla_ffi` reads. It is part of the key in JAX's persistent cache,
# so raise its number with any change to what a module is rewritten to.
TARGET = "crossrep_collective_v1"

# Every opcode of a collective starts with one of these. Those that are not known are refused, so none stays on Gloo.
_COLLECTIVE_PREFIXES = ("all-", "collective-", "reduce-scatter", "ragged-all-to-all")
_CONTROL_FLOW = ("while", "conditional", "call")
_TYPED_FFI = 4
_TOKEN = Shape.scalar("s32")

_Attributes = dict[str, str | int | list[int]]


def _is_collective(instruction: Instruction) -> bool:
    return instruction.opcode.startswith(_COLLECTIVE_PREFIXES)


def has_collectives(encoded: bytes) -> bool:
    """Whether an `HloModuleProto` has any collective of XLA's."""
    # Most modules are ruled out without being decoded.
    if not any(prefix.encode() in encoded for prefix in _COLLECTIVE_PREFIXES):
        return False
    return any(_is_collective(it) for own in Module(encoded).computations for it in own.instructions)


def rewrite(encoded: bytes) -> bytes | None:
    """Takes and returns an `HloModuleProto`. It returns None for one that has no collectives."""
    if not has_collectives(encoded):
        return None
    module = Module(encoded)
    placement = _Placement(module)
    # The computations that have collectives, in them or in those that they call.
    communicating: set[int] = set()
    for computation in list(module.computations):
        ordered = [it for it in computation.instructions if _communicates(it, communicating)]
        if ordered:
            communicating.add(computation.id)
            _ComputationRewrite(module, computation, placement).run(ordered)
    return module.encode()


def _communicates(instruction: Instruction, communicating: set[int]) -> bool:
    if instruction.opcode in _CONTROL_FLOW:
        return not communicating.isdisjoint(instruction.called_ids)
    return _is_collective(instruction)


class _Placement:
    """Which of JAX's devices run a module."""

    def __init__(self, module: Module) -> None:
        devices = module.devices()
        if not devices:
            raise _hooks.unsupported(f"does not say which devices run {module.name}")
        self._replicas, self._partitions = len(devices), len(devices[0])
        self._ids = [device for replica in devices for device in replica]
        digest = hashlib.sha256(str(sorted(self._ids)).encode()).digest()
        self._mesh = int.from_bytes(digest[:7], "little")

    def groups(self, collective: Instruction) -> list[list[int]]:
        """The ids of the devices in each group, in rank order."""
        groups = _native.xla_groups(collective.encode(), self._replicas, self._partitions)
        return [[self._ids[number] for number in group] for group in groups]

    def attributes(self, groups: list[list[int]]) -> _Attributes:
        """How a custom call names its groups: `groups` has -1 after each, and `mesh` stands for the set of all devices.

        A program on one device lists no group, since the persistent cache may give it to any device.
        """
        if len(self._ids) == 1:
            return {"groups": [], "mesh": 0}
        return {"groups": [it for group in groups for it in [*group, -1]], "mesh": self._mesh}


def _backend_config(attributes: _Attributes) -> str:
    """The attributes as a dictionary of MLIR's."""

    def spelled(value: str | int | list[int]) -> str:
        if isinstance(value, str):
            return '"' + re.sub(r'[^ -~]|["\\]', "_", value) + '"'
        if isinstance(value, int):
            return f"{value} : i64"
        return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"

    return "{" + ", ".join(f"{name} = {spelled(value)}" for name, value in attributes.items()) + "}"


def _add_custom_call(
    computation: Computation, shape: Shape, operands: Sequence[Instruction], attributes: _Attributes
) -> Instruction:
    call = computation.add("custom-call", shape, operands)
    call.message.set(InstructionField.CUSTOM_CALL_TARGET, TARGET)
    call.message.set(InstructionField.CUSTOM_CALL_API_VERSION, _TYPED_FFI)
    call.message.set(InstructionField.HAS_SIDE_EFFECT, True)
    call.message.set(InstructionField.BACKEND_CONFIG, _backend_config(attributes))
    return call


def _has_flat_blocks(operand: Shape, result: Shape, dimension: int) -> bool:
    """Whether two arrays have one order in memory, in which the `dimension` that is cut or joined varies slowest.

    That is -1 if there is none.
    """
    if 0 in operand.dimensions or 0 in result.dimensions:
        return True

    def order(shape: Shape) -> list[int]:
        # The place of a dimension of length 1 makes no difference.
        return [it for it in shape.major_to_minor() if max(operand.dimensions[it], result.dimensions[it]) > 1]

    return order(operand) == order(result) and dimension not in order(result)[1:]


class _ComputationRewrite:
    """Rewrites one computation."""

    def __init__(self, module: Module, computation: Computation, placement: _Placement) -> None:
        self._module, self._computation, self._placement = module, computation, placement
        # The token of the latest call. The list is empty before the first.
        self._token: list[Instruction] = []

    def run(self, ordered: list[Instruction]) -> None:
        """`ordered` has the collectives, and the control flow that has collectives in it."""
        if len(ordered) == 1 and ordered[0].opcode in _CONTROL_FLOW:
            return
        computation, replaced = self._computation, set(ordered)
        for instruction in computation.take_instructions():
            if instruction not in replaced:
                computation.instructions.append(instruction)
                continue
            id, first = instruction.id, len(computation.instructions)
            predecessors = instruction.message.integers(InstructionField.CONTROL_PREDECESSOR_IDS)
            is_collective = _is_collective(instruction)
            result = self._collective(instruction) if is_collective else self._control_flow(instruction)
            for added in computation.instructions[first:]:
                added.message.set_all(InstructionField.CONTROL_PREDECESSOR_IDS, predecessors)
            computation.stand_in(result, id)

    def _control_flow(self, instruction: Instruction) -> Instruction:
        """Moves a loop, a branch or a call into a computation that also has a *fence*, which reads the token and writes the
        next. XLA's runtime starts a `call` once all that it reads is ready, and counts it as writing until it ends."""
        operands = self._computation.operands(instruction)
        wrapper = self._module.add_computation("in_order", self._computation)
        parameters = wrapper.add_parameters(it.shape for it in [*operands, *self._token])
        instruction.message.set_all(InstructionField.CONTROL_PREDECESSOR_IDS, [])
        wrapper.adopt(instruction, parameters[: len(operands)])
        fence = _add_custom_call(wrapper, _TOKEN, parameters[len(operands) :], {"op": "fence"})
        root = wrapper.add_tuple([instruction, fence])
        wrapper.set_root(root)
        call = self._computation.add_calling("call", root.shape, [*operands, *self._token], wrapper)
        result, *self._token = self._computation.add_elements(call)
        return result

    def _collective(self, collective: Instruction) -> Instruction:
        computation, shapes = self._computation, collective.shape.parts()
        operands = [
            _packed.add_conversion(computation, it, _packed.unpacked(it.shape))
            for it in computation.operands(collective)
        ]
        results = self._calls(collective, operands, list(map(_packed.unpacked, shapes)))
        results = [_packed.add_conversion(computation, it, shape) for it, shape in zip(results, shapes)]
        return computation.add_tuple(results) if collective.shape.is_tuple else results[0]

    def _calls(
        self, collective: Instruction, operands: list[Instruction], shapes: list[Shape]
    ) -> list[Instruction]:
        """Adds the calls that do what a collective does, and returns its results, which have these shapes."""
        attributes = self._attributes(collective)
        self._check_layouts(collective, operands, shapes)
        groups = self._placement.groups(collective)
        attributes |= self._placement.attributes(groups)
        attributes["label"] = f"{self._module.name}({', '.join(str(it.shape) for it in operands)})"
        if collective.opcode not in ("all-reduce", "reduce-scatter"):
            return self._call(collective, operands, shapes, attributes)
        reducer = self._module.computation(collective.called_ids[0])
        if reduction := _reducers.reduction_of(reducer, shapes):
            return self._call(collective, operands, shapes, attributes | {"reduction": reduction})
        size = self._common_size(collective, groups)
        return [self._fold(collective, reducer, size, *it, attributes) for it in zip(operands, shapes)]

    def _attributes(self, collective: Instruction) -> _Attributes:
        """Those that say what the op is. It fails for a collective, or a form of one, that is not known."""
        fields = collective.message
        match collective.opcode:
            case "all-reduce" | "reduce-scatter" | "all-gather" | "ragged-all-to-all":
                return {"op": collective.opcode}
            # XLA has turned each all-to-all on one array into one on a tuple.
            case "all-to-all" if collective.shape.is_tuple:
                return {"op": "all-to-all"}
            case "collective-broadcast":
                has_roots = fields.integer(InstructionField.HAS_DYNAMIC_ROOT)
                return {"op": "broadcast-from-roots" if has_roots else "collective-broadcast"}
            case "collective-permute" if not fields.blobs(InstructionField.DYNAMIC_SLICE_SIZES):
                pairs = map(Message, fields.blobs(InstructionField.SOURCE_TARGET_PAIRS))
                ends = [pair.integer(end) for pair in pairs for end in (PairField.SOURCE, PairField.TARGET)]
                return {"op": "collective-permute", "pairs": ends}
        raise _hooks.unsupported(
            f"has a form of {collective.opcode} that is not known, in {self._where(collective)}"
        )

    def _check_layouts(
        self, collective: Instruction, operands: list[Instruction], shapes: list[Shape]
    ) -> None:
        """The custom call treats arrays as flat. XLA lays them out for that, as its own collectives do the same."""
        if collective.opcode == "ragged-all-to-all":
            pairs, dimension = [(operands[0], shapes[0]), (operands[1], shapes[0])], 0
        else:
            pairs = list(zip(operands, shapes))
            dimension = next(iter(collective.message.integers(InstructionField.DIMENSIONS)), -1)
        if not all(_has_flat_blocks(operand.shape, shape, dimension) for operand, shape in pairs):
            raise _hooks.unsupported(f"gives {self._where(collective)} a layout that is not known")

    def _common_size(self, collective: Instruction, groups: list[list[int]]) -> int:
        if len(set(map(len, groups))) > 1:
            raise InvalidArgumentError(
                f"{self._where(collective)} has a reducer of its own, so its groups must be of one size"
            )
        return len(groups[0])

    def _fold(
        self,
        collective: Instruction,
        reducer: Computation,
        size: int,
        operand: Instruction,
        shape: Shape,
        attributes: _Attributes,
    ) -> Instruction:
        """Reduces one operand with a reducer for which crossrep has no kernel. An all-to-all brings each device the values
        of all `size` ranks, and XLA folds them."""
        blocks = [operand] * size if collective.opcode == "all-reduce" else [operand]
        values = self._call(collective, blocks, [shape] * size, attributes | {"op": "all-to-all"})
        return values[0] if size == 1 else _reducers.add_fold(self._computation, reducer, values)

    def _call(
        self,
        collective: Instruction,
        operands: list[Instruction],
        shapes: list[Shape],
        attributes: _Attributes,
    ) -> list[Instruction]:
        """Adds a custom call behind the last one, and returns its results."""
        # The first call follows no other, so any array will do as its token.
        token = self._token or operands[:1]
        shape = Shape.tuple_of([*shapes, _TOKEN])
        call = _add_custom_call(self._computation, shape, [*operands, *token], attributes)
        call.message.set_all(InstructionField.METADATA, collective.message.blobs(InstructionField.METADATA))
        *results, last = self._computation.add_elements(call)
        self._token = [last]
        return results

    def _where(self, instruction: Instruction) -> str:
        return f"{instruction.name} in {self._module.name}"
