"""Measures a large gRPC request before it is parsed.

Protobuf holds the GIL until it has built it all, and an empty message, which is two bytes on the
wire, takes over a hundred in memory.
"""

from google.protobuf.message import DecodeError, Message

from octavo_core.api import limits
from octavo_core.errors import InvalidRequest
from octavo_core.pb import inference_pb2 as pb

SAFE_BYTES = 2 * limits.MAX_GRPC_FIELDS  # no request up to this size can be past a limit

_VARINT, _LENGTH = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
_IMAGES = {pb.ContentPart.DESCRIPTOR.fields_by_name[name] for name in ("image", "image_url")}


def check_size(data: bytes, kind: type[Message]) -> None:
    """It blocks, and raises `InvalidRequest` or `DecodeError`."""
    pending, fields, image_bytes = [(kind.DESCRIPTOR, 0, len(data))], 0, 0
    while pending:
        message, at, end = pending.pop()
        while at < end:
            if (fields := fields + 1) > limits.MAX_GRPC_FIELDS:
                raise InvalidRequest("request", f"holds more than {limits.MAX_GRPC_FIELDS} fields")
            number, start, at = _field(data, at, end)
            field = message.fields_by_number.get(number) if start < at else None
            if field in _IMAGES:
                image_bytes += at - start
            elif field and field.message_type:
                pending.append((field.message_type, start, at))
    if len(data) - image_bytes > (most := limits.MAX_PLAIN_REQUEST_BYTES):
        raise InvalidRequest("request", f"holds more than {most} bytes beside its images")


def _field(data: bytes, at: int, end: int) -> tuple[int, int, int]:
    """Its number, and where its content starts and ends. A scalar's content is empty."""
    tag, at = _varint(data, at, end)
    if (wire_type := tag & 7) == _LENGTH:
        length, start = _varint(data, at, end)
        at = start + length
    elif wire_type == _VARINT:
        start = at = _varint(data, at, end)[1]
    elif wire_type in _FIXED_BYTES:
        start = at = at + _FIXED_BYTES[wire_type]
    else:
        raise DecodeError
    if at > end or tag >> 32:
        raise DecodeError
    return tag >> 3, start, at


def _varint(data: bytes, at: int, end: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : min(end, at + 10)]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise DecodeError
