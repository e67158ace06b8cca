from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RankCommand(_message.Message):
    __slots__ = ("update_weights", "read_adapter", "drop_adapter", "read_frames", "write_frames", "clear_frames", "dismiss", "check_weights", "verify_packed_weights")
    UPDATE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    READ_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    DROP_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    READ_FRAMES_FIELD_NUMBER: _ClassVar[int]
    WRITE_FRAMES_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FRAMES_FIELD_NUMBER: _ClassVar[int]
    DISMISS_FIELD_NUMBER: _ClassVar[int]
    CHECK_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    VERIFY_PACKED_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    update_weights: str
    read_adapter: str
    drop_adapter: int
    read_frames: Frames
    write_frames: Frames
    clear_frames: Frames
    dismiss: bool
    check_weights: CheckSlice
    verify_packed_weights: bool
    def __init__(self, update_weights: _Optional[str] = ..., read_adapter: _Optional[str] = ..., drop_adapter: _Optional[int] = ..., read_frames: _Optional[_Union[Frames, _Mapping]] = ..., write_frames: _Optional[_Union[Frames, _Mapping]] = ..., clear_frames: _Optional[_Union[Frames, _Mapping]] = ..., dismiss: bool = ..., check_weights: _Optional[_Union[CheckSlice, _Mapping]] = ..., verify_packed_weights: bool = ...) -> None: ...

class CheckSlice(_message.Message):
    __slots__ = ("seconds", "is_first")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_FIRST_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    is_first: bool
    def __init__(self, seconds: _Optional[float] = ..., is_first: bool = ...) -> None: ...

class Frames(_message.Message):
    __slots__ = ("indices", "parts", "by_frame")
    INDICES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    BY_FRAME_FIELD_NUMBER: _ClassVar[int]
    indices: _containers.RepeatedScalarFieldContainer[int]
    parts: _containers.RepeatedScalarFieldContainer[int]
    by_frame: bool
    def __init__(self, indices: _Optional[_Iterable[int]] = ..., parts: _Optional[_Iterable[int]] = ..., by_frame: bool = ...) -> None: ...
