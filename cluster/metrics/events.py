"""These functions encode the few records that TensorBoard needs in order to show scalars.

The libraries that could do it import torch, which would cost the driver over a second at each
start. The numbers of the fields are those of TensorFlow's `event.proto` and `summary.proto`.
"""

import ctypes
import struct
import time
from collections.abc import Mapping
from functools import cache

_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5  # Protocol Buffers' wire types
_CASTAGNOLI = 0x82F63B78


def opening(first_step: int) -> bytes:
    """Return the start of a file, which hides whatever earlier ones have from this step on."""
    version = _field(3, _BYTES, b"brain.Event:2")
    session_start = _field(7, _BYTES, _field(1, _VARINT, _varint(1)))
    return _event(0, version) + _event(first_step, session_start)


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    """Return the record of these values. One that is too large for a float32 becomes infinite."""
    summary = b""
    for name, value in values.items():
        number = struct.pack("<f", ctypes.c_float(value).value)
        summary += _field(1, _BYTES, _field(1, _BYTES, name.encode()) + _field(2, _FLOAT, number))
    return _event(step, _field(5, _BYTES, summary))


def _event(step: int, content: bytes) -> bytes:
    """Return an event as a TFRecord: its length and then its bytes, each with a checksum."""
    wall_time = _field(1, _DOUBLE, struct.pack("<d", time.time()))
    event = wall_time + _field(2, _VARINT, _varint(int(step))) + content
    return b"".join(piece + _checksum(piece) for piece in (struct.pack("<Q", len(event)), event))


def _field(number: int, wire_type: int, data: bytes) -> bytes:
    length = _varint(len(data)) if wire_type == _BYTES else b""
    return _varint(number << 3 | wire_type) + length + data


def _varint(number: int) -> bytes:
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + _varint(number >> 7)


def _checksum(data: bytes) -> bytes:
    """Return the CRC-32C, rotated and offset as TFRecord has it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _crc_of_byte((crc ^ byte) & 255) ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (_CASTAGNOLI if crc & 1 else 0)
    return crc
