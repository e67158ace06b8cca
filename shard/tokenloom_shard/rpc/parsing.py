"""Parses large requests in pieces. Protobuf holds the GIL for a whole parse, and no step can run meanwhile.

To merge a message's fields a few at a time gives the same message as to parse them at once. Only proto2's groups,
which no message of ours has, are refused here and kept as unknown fields there.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError, Message

from tokenloom_proto.errors import InvalidRequest
from tokenloom_shard.rpc.callers import caller_of
from tokenloom_shard.rpc.pacing import Pacer
from tokenloom_shard.rpc.statuses import Context, abort

PIECE_BYTES = 2**20  # the largest grammar fits, so only what is unusual has its fields looked at in Python
PIECE_FIELDS = 2**12
COPIED_BYTES_PER_S = 1e9
MAX_FIELDS = 2**17  # of one message, where each entry of a map, or of a list of messages or strings, counts as one
MAX_LIST_BYTES = 2**24  # of a list of numbers. The ids of a million tokens take 3 MB

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5  # the wire types of proto3
_LONGEST_VARINT = 10


class PacedParsing(grpc.aio.ServerInterceptor):
    """Takes the parsing of our services' requests over from gRPC, which would do it in one go."""

    def __init__(self) -> None:
        self._pacer = Pacer()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], call: Any) -> Any:
        handler = await continuation(call)
        if not handler or handler.request_streaming or call.method.startswith("/grpc."):
            return handler

        async def answer(data: bytes, context: Context) -> Any:
            request = await self._parse(handler.request_deserializer, data, context)
            return await handler.unary_unary(request, context)

        async def stream(data: bytes, context: Context) -> AsyncIterator[Any]:
            request = await self._parse(handler.request_deserializer, data, context)
            async for response in handler.unary_stream(request, context):
                yield response

        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, response_serializer=handler.response_serializer)
        return grpc.unary_unary_rpc_method_handler(answer, response_serializer=handler.response_serializer)

    async def _parse(self, from_string: Callable[[bytes], Message], data: bytes, context: Context) -> Message:
        try:
            if len(data) <= PIECE_BYTES:
                return from_string(data)
            await asyncio.sleep(len(data) / COPIED_BYTES_PER_S)  # gRPC has just held the GIL about as long
            request = from_string(b"")
            pieces = merge_in_pieces(request, memoryview(data))
            caller = caller_of(context.peer())
            while True:
                async with self._pacer.piece(caller.path):
                    if next(pieces, None) is None:
                        return request
        except DecodeError:
            await abort(context, InvalidRequest("The request is not a valid protobuf message of this call's type"))
        except InvalidRequest as error:
            await abort(context, error)


class _Field(NamedTuple):
    """Where a field lies among its message's bytes."""

    number: int
    start: int
    value_start: int
    end: int


def merge_in_pieces(message: Message, data: memoryview) -> Iterator[int]:
    """Merge `data` into `message`, and yield each piece's size. Raises `DecodeError` or `InvalidRequest`."""
    merged = 0  # the bytes of `data` up to here are in `message`
    for count, field in enumerate(_fields(data), 1):
        described = message.DESCRIPTOR.fields_by_number.get(field.number)
        if count > MAX_FIELDS:
            problem = f"has too many entries: one {message.DESCRIPTOR.name} may have {MAX_FIELDS} in all"
            raise InvalidRequest(problem, described.name if described else str(field.number))
        if described and field.end - field.value_start > PIECE_BYTES:
            yield _merge(message, data[merged : field.start])
            yield from _merge_large(message, data, field)
            merged = field.end
        elif field.end - merged > PIECE_BYTES or count % PIECE_FIELDS == 0:
            yield _merge(message, data[merged : field.end])
            merged = field.end
    yield _merge(message, data[merged:])


def _merge_large(message: Message, data: memoryview, field: _Field) -> Iterator[int]:
    """Merge one field that is larger than a piece. Only a message can be cut further."""
    described = message.DESCRIPTOR.fields_by_number[field.number]
    value = data[field.value_start : field.end]
    if described.message_type and not described.message_type.GetOptions().map_entry:
        held = getattr(message, described.name)
        inner = held if isinstance(held, Message) else held.add()  # a repeated field gets another entry
        yield from merge_in_pieces(inner, value)
    elif described.type in (described.TYPE_BYTES, described.TYPE_STRING) or len(value) <= MAX_LIST_BYTES:
        yield _merge(message, data[field.start : field.end])
    else:
        raise InvalidRequest(f"may have {MAX_LIST_BYTES} bytes, got {len(value)}", described.name)


def _merge(message: Message, piece: memoryview) -> int:
    return message.MergeFromString(piece)  # type: ignore[arg-type]


def _fields(data: memoryview) -> Iterator[_Field]:
    start = 0
    while start < len(data):
        tag, value_start = _read_varint(data, start)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, end = _read_varint(data, value_start)
        elif wire_type == _DELIMITED:
            size, value_start = _read_varint(data, value_start)
            end = value_start + size
        elif wire_type in (_FIXED64, _FIXED32):
            end = value_start + (8 if wire_type == _FIXED64 else 4)
        else:
            raise DecodeError(f"Wire type {wire_type} is unknown")
        if end > len(data):
            raise DecodeError("A field is cut short")
        yield _Field(number, start, value_start, end)
        start = end


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Give the number, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("A number does not end")
