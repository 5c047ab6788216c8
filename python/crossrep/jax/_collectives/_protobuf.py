"""Reads and writes protobuf messages by field number, with no schema.

A message that is edited this way keeps the fields that a newer XLA has added.
"""

from collections.abc import Iterable, Iterator

# A field's number, its wire type, and its value. Only a varint's value is an integer.
Field = tuple[int, int, int | bytes]

_VARINT, _FIXED_64, _BYTES, _FIXED_32 = 0, 1, 2, 5


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Returns the value, and the position after it."""
    value = shift = 0
    while True:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def fields_of(data: bytes) -> Iterator[Field]:
    position = 0
    while position < len(data):
        key, position = _read_varint(data, position)
        number, wire_type = key >> 3, key & 7
        if wire_type == _VARINT:
            value, position = _read_varint(data, position)
            yield number, wire_type, value
            continue
        if wire_type == _BYTES:
            length, position = _read_varint(data, position)
        else:
            length = {_FIXED_64: 8, _FIXED_32: 4}[wire_type]
        yield number, wire_type, data[position : position + length]
        position += length


class Message:
    """A decoded message. The messages within it stay bytes. Integers must not be negative."""

    def __init__(self, data: bytes = b"") -> None:
        self._fields = list(fields_of(data))

    def blobs(self, number: int) -> list[bytes]:
        """The values of a repeated field of messages or strings."""
        return [value for own, _, value in self._fields if own == number and isinstance(value, bytes)]

    def blob(self, number: int) -> bytes:
        return (self.blobs(number) or [b""])[-1]

    def text(self, number: int) -> str:
        return self.blob(number).decode(errors="replace")

    def integers(self, number: int) -> list[int]:
        """The values of a repeated field of integers, packed or not."""
        values = []
        for own, _, value in self._fields:
            if own == number and isinstance(value, int):
                values.append(value)
            elif own == number and isinstance(value, bytes):
                position = 0
                while position < len(value):
                    packed, position = _read_varint(value, position)
                    values.append(packed)
        return values

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def set(self, number: int, value: int | str | bytes) -> "Message":
        return self.set_all(number, [value])

    def set_all(self, number: int, values: Iterable[int | str | bytes]) -> "Message":
        """Replaces all values of a field."""
        self._fields = [field for field in self._fields if field[0] != number]
        for value in values:
            plain = value.encode() if isinstance(value, str) else value
            self._fields.append((number, _VARINT if isinstance(plain, int) else _BYTES, plain))
        return self

    def encode(self) -> bytes:
        parts = []
        for number, wire_type, value in self._fields:
            parts.append(_varint(number << 3 | wire_type))
            if isinstance(value, int):
                parts.append(_varint(value))
            else:
                parts += [_varint(len(value)), value] if wire_type == _BYTES else [value]
        return b"".join(parts)
