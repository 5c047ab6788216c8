"""Widens the types of under 8 bits, which XLA packs. It does that itself only for the collectives that its CPU backend has."""

from ._hlo import Computation, Instruction, Shape

# The values of `PrimitiveType` for s4, u4, s2, u2, s1 and u1. Any other packed type is a float.
_PACKED_INTEGERS = {21, 22, 26, 27, 30, 31}


def unpacked(shape: Shape) -> Shape:
    """The same shape, with a type that has whole bytes and holds all its values."""
    if not shape.is_packed:
        return shape
    return shape.with_type_of(Shape.scalar("s8" if shape.element_type in _PACKED_INTEGERS else "f32"))


def add_conversion(computation: Computation, value: Instruction, shape: Shape) -> Instruction:
    """Converts a value to the type of `shape`, unless it has that."""
    if value.shape.element_type == shape.element_type:
        return value
    return computation.add_fusion([value], lambda fused, parameters: fused.add("convert", shape, parameters))
