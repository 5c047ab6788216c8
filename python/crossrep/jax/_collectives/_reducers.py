"""Finds crossrep's reduction for a collective's reducer, or else has XLA apply the reducer itself."""

from collections.abc import Sequence

from ._hlo import Computation, Instruction, InstructionField, Shape

_INTEGERS = {"pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64"}
_ORDERED = _INTEGERS | {"f16", "bf16", "f32", "f64"}
_NUMBERS = _ORDERED | {"c64", "c128"}
# For each opcode, crossrep's name for it and the types for which it has a kernel.
_REDUCTIONS = {
    "add": ("sum", _NUMBERS),
    "multiply": ("product", _NUMBERS),
    "minimum": ("min", _ORDERED),
    "maximum": ("max", _ORDERED),
    "and": ("and", _INTEGERS),
    "or": ("or", _INTEGERS),
    "xor": ("xor", _INTEGERS),
}


def reduction_of(reducer: Computation, shapes: Sequence[Shape]) -> str | None:
    """The name of the reduction that does to arrays of these shapes what `reducer` does, if there is one."""
    root = reducer.root
    if root.opcode not in _REDUCTIONS:
        return None
    name, types = _REDUCTIONS[root.opcode]
    left, right = reducer.operands(root)
    takes_both = left is not right and left.opcode == right.opcode == "parameter"
    return name if takes_both and all(shape.type_name in types for shape in shapes) else None


def add_fold(computation: Computation, reducer: Computation, values: Sequence[Instruction]) -> Instruction:
    """Adds instructions that fold arrays of one shape from the left, element by element."""
    shape = values[0].shape
    # XLA widens the operands of a collective on narrow types, but leaves its reducer as it was.
    folded_shape = shape.with_type_of(reducer.root.shape)

    def fold(fused: Computation, parameters: list[Instruction]) -> Instruction:
        def converted(value: Instruction, to: Shape) -> Instruction:
            return value if value.shape.element_type == to.element_type else fused.add("convert", to, [value])

        total, *others = (converted(it, folded_shape) for it in parameters)
        for other in others:
            total = fused.add_calling("map", folded_shape, [total, other], reducer)
            total.message.set_all(InstructionField.DIMENSIONS, range(len(shape.dimensions)))
        return converted(total, shape)

    return computation.add_fusion(values, fold)
