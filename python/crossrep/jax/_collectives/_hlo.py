"""Reads and edits an `HloModuleProto`. The field numbers are those of XLA's `hlo.proto` and `xla_data.proto`."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from ._protobuf import Message, fields_of


class ModuleField:
    NAME = 1
    COMPUTATIONS = 3
    DEVICE_ASSIGNMENT = 15


class AssignmentField:
    # There is an entry for each partition, which has a device for each replica.
    PARTITIONS = 3
    DEVICES_OF_PARTITION = 1


class ComputationField:
    NAME = 1
    INSTRUCTIONS = 2
    ID = 5
    ROOT_ID = 6
    IS_FUSION = 7
    EXECUTION_THREAD = 8


class InstructionField:
    NAME = 1
    OPCODE = 2
    SHAPE = 3
    METADATA = 7
    PARAMETER_NUMBER = 9
    FUSION_KIND = 11
    TUPLE_INDEX = 13
    DIMENSIONS = 14
    DYNAMIC_SLICE_SIZES = 20
    CUSTOM_CALL_TARGET = 28
    ID = 35
    OPERAND_IDS = 36
    CONTROL_PREDECESSOR_IDS = 37
    CALLED_COMPUTATION_IDS = 38
    BACKEND_CONFIG = 43
    SOURCE_TARGET_PAIRS = 52
    HAS_SIDE_EFFECT = 65
    CUSTOM_CALL_API_VERSION = 77
    HAS_DYNAMIC_ROOT = 100


class PairField:
    SOURCE = 1
    TARGET = 2


class ShapeField:
    ELEMENT_TYPE = 2
    DIMENSIONS = 3
    TUPLE_SHAPES = 4
    LAYOUT = 5


class LayoutField:
    MINOR_TO_MAJOR = 1
    ELEMENT_SIZE_IN_BITS = 7


# The names of the common values of `PrimitiveType`.
_TYPE_NAMES = {
    1: "pred", 2: "s8", 3: "s16", 4: "s32", 5: "s64", 6: "u8", 7: "u16", 8: "u32", 9: "u64",
    10: "f16", 11: "f32", 12: "f64", 13: "tuple", 15: "c64", 16: "bf16", 18: "c128",
}  # fmt: skip
_TYPE_NUMBERS = {name: number for number, name in _TYPE_NAMES.items()}


class Shape:
    """A `ShapeProto`, with its layout."""

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self._message = Message(encoded)
        self.element_type = self._message.integer(ShapeField.ELEMENT_TYPE)
        self.type_name = _TYPE_NAMES.get(self.element_type, f"type{self.element_type}")
        self.dimensions = self._message.integers(ShapeField.DIMENSIONS)

    @staticmethod
    def scalar(type_name: str) -> "Shape":
        message = Message().set(ShapeField.ELEMENT_TYPE, _TYPE_NUMBERS[type_name])
        return Shape(message.set(ShapeField.LAYOUT, b"").encode())

    @staticmethod
    def tuple_of(shapes: Iterable["Shape"]) -> "Shape":
        message = Message().set(ShapeField.ELEMENT_TYPE, _TYPE_NUMBERS["tuple"])
        return Shape(message.set_all(ShapeField.TUPLE_SHAPES, (shape.encoded for shape in shapes)).encode())

    @property
    def is_tuple(self) -> bool:
        return self.type_name == "tuple"

    @property
    def is_packed(self) -> bool:
        """Whether several elements share a byte."""
        return 0 < self._layout().integer(LayoutField.ELEMENT_SIZE_IN_BITS) < 8

    def parts(self) -> list["Shape"]:
        """The elements of a tuple, or else the shape itself."""
        return list(map(Shape, self._message.blobs(ShapeField.TUPLE_SHAPES))) if self.is_tuple else [self]

    def major_to_minor(self) -> list[int]:
        """The numbers of the dimensions, starting with the one that varies slowest in memory."""
        return self._layout().integers(LayoutField.MINOR_TO_MAJOR)[::-1]

    def with_type_of(self, other: "Shape") -> "Shape":
        bits = other._layout().integers(LayoutField.ELEMENT_SIZE_IN_BITS)
        layout = self._layout().set_all(LayoutField.ELEMENT_SIZE_IN_BITS, bits)
        message = Message(self.encoded).set(ShapeField.ELEMENT_TYPE, other.element_type)
        return Shape(message.set(ShapeField.LAYOUT, layout.encode()).encode())

    def _layout(self) -> Message:
        return Message(self._message.blob(ShapeField.LAYOUT))

    def __str__(self) -> str:
        return f"{self.type_name}[{','.join(map(str, self.dimensions))}]"


class Instruction:
    """An `HloInstructionProto`. It is decoded only if more than its opcode is asked for, which few are."""

    def __init__(self, encoded: bytes) -> None:
        self._encoded = encoded

    @cached_property
    def message(self) -> Message:
        return Message(self._encoded)

    @cached_property
    def opcode(self) -> str:
        opcodes = (
            value for number, _, value in fields_of(self._encoded) if number == InstructionField.OPCODE
        )
        opcode = next(opcodes, b"")
        return opcode.decode() if isinstance(opcode, bytes) else ""

    @property
    def name(self) -> str:
        return self.message.text(InstructionField.NAME)

    @property
    def id(self) -> int:
        return self.message.integer(InstructionField.ID)

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.message.blob(InstructionField.SHAPE))

    @property
    def called_ids(self) -> list[int]:
        return self.message.integers(InstructionField.CALLED_COMPUTATION_IDS)

    def encode(self) -> bytes:
        return self.message.encode() if "message" in self.__dict__ else self._encoded


class Computation:
    """An `HloComputationProto`. Its instructions come after their operands."""

    def __init__(self, module: "Module", message: Message) -> None:
        self._module = module
        self.message = message
        self.id = message.integer(ComputationField.ID)
        self.instructions = list(map(Instruction, message.blobs(ComputationField.INSTRUCTIONS)))

    @cached_property
    def _by_id(self) -> dict[int, Instruction]:
        return {instruction.id: instruction for instruction in self.instructions}

    @cached_property
    def _new_ids(self) -> "itertools.count[int]":
        # The upper 32 bits of an instruction's id are the id of its computation.
        return itertools.count(max(self._by_id, default=self.id << 32) + 1)

    @property
    def root(self) -> Instruction:
        return self._by_id[self.message.integer(ComputationField.ROOT_ID)]

    def set_root(self, root: Instruction) -> None:
        self.message.set(ComputationField.ROOT_ID, root.id)

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self._by_id[it] for it in instruction.message.integers(InstructionField.OPERAND_IDS)]

    def take_instructions(self) -> list[Instruction]:
        """Empties the computation, so that it can be written again. Operands and ids are still looked up."""
        _ = self._new_ids
        taken, self.instructions = self.instructions, []
        return taken

    def adopt(self, instruction: Instruction, operands: Sequence[Instruction]) -> Instruction:
        """Appends an instruction, with a new id and these operands."""
        instruction.message.set(InstructionField.ID, next(self._new_ids))
        instruction.message.set_all(InstructionField.OPERAND_IDS, (it.id for it in operands))
        self.instructions.append(instruction)
        return instruction

    def stand_in(self, instruction: Instruction, id: int) -> None:
        """Gives an instruction that nothing uses yet the id of one that is gone, and so makes it serve that one's users."""
        instruction.message.set(InstructionField.ID, id)
        self._by_id[id] = instruction

    def add(self, opcode: str, shape: Shape, operands: Sequence[Instruction] = ()) -> Instruction:
        message = Message().set(InstructionField.NAME, self._module.new_name(opcode))
        message.set(InstructionField.OPCODE, opcode).set(InstructionField.SHAPE, shape.encoded)
        return self.adopt(Instruction(message.encode()), operands)

    def add_parameters(self, shapes: Iterable[Shape]) -> list[Instruction]:
        parameters = [self.add("parameter", shape) for shape in shapes]
        for number, parameter in enumerate(parameters):
            parameter.message.set(InstructionField.PARAMETER_NUMBER, number)
        return parameters

    def add_tuple(self, elements: Sequence[Instruction]) -> Instruction:
        return self.add("tuple", Shape.tuple_of(it.shape for it in elements), elements)

    def add_elements(self, whole: Instruction) -> list[Instruction]:
        """Takes a tuple apart."""
        elements = [self.add("get-tuple-element", shape, [whole]) for shape in whole.shape.parts()]
        for index, element in enumerate(elements):
            element.message.set(InstructionField.TUPLE_INDEX, index)
        return elements

    def add_calling(
        self, opcode: str, shape: Shape, operands: Sequence[Instruction], callee: "Computation"
    ) -> Instruction:
        instruction = self.add(opcode, shape, operands)
        instruction.message.set(InstructionField.CALLED_COMPUTATION_IDS, callee.id)
        return instruction

    def add_fusion(
        self,
        operands: Sequence[Instruction],
        build: Callable[["Computation", list[Instruction]], Instruction],
    ) -> Instruction:
        """Adds element-wise ops. XLA has made its fusions by now, and its code generator expects such ops in one.

        `build` takes the fusion's computation and its parameters, and returns the root.
        """
        fused = self._module.add_computation("fused", self)
        fused.message.set(ComputationField.IS_FUSION, True)
        root = build(fused, fused.add_parameters(it.shape for it in operands))
        fused.set_root(root)
        fusion = self.add_calling("fusion", root.shape, operands, fused)
        fusion.message.set(InstructionField.FUSION_KIND, "kLoop")
        return fusion

    def encode(self) -> bytes:
        instructions = (instruction.encode() for instruction in self.instructions)
        return self.message.set_all(ComputationField.INSTRUCTIONS, instructions).encode()


class Module:
    """An `HloModuleProto`. Its computations come after those that they call."""

    def __init__(self, encoded: bytes) -> None:
        self._message = Message(encoded)
        self.name = self._message.text(ModuleField.NAME)
        self.computations = [
            Computation(self, Message(it)) for it in self._message.blobs(ModuleField.COMPUTATIONS)
        ]
        self._by_id = {computation.id: computation for computation in self.computations}
        self._new_ids = itertools.count(max(self._by_id, default=0) + 1)
        self._name_numbers = itertools.count()

    def devices(self) -> list[list[int]]:
        """The ids of the program's devices, by replica and then by partition. It is empty if the module has none."""
        assignment = Message(self._message.blob(ModuleField.DEVICE_ASSIGNMENT))
        partitions = map(Message, assignment.blobs(AssignmentField.PARTITIONS))
        return list(map(list, zip(*(it.integers(AssignmentField.DEVICES_OF_PARTITION) for it in partitions))))

    def computation(self, id: int) -> Computation:
        return self._by_id[id]

    def new_name(self, stem: str) -> str:
        return f"crossrep_{stem}.{next(self._name_numbers)}"

    def add_computation(self, stem: str, caller: Computation) -> Computation:
        """Adds an empty computation, which `caller` may call."""
        message = Message().set(ComputationField.NAME, self.new_name(stem))
        message.set(ComputationField.ID, next(self._new_ids))
        message.set_all(
            ComputationField.EXECUTION_THREAD, caller.message.blobs(ComputationField.EXECUTION_THREAD)
        )
        computation = Computation(self, message)
        self.computations.insert(self.computations.index(caller), computation)
        return computation

    def encode(self) -> bytes:
        computations = (computation.encode() for computation in self.computations)
        return self._message.set_all(ModuleField.COMPUTATIONS, computations).encode()
