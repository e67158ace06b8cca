"""From a file's bytes to pixels and samples. A file past a limit raises `ValueError` before it is unpacked."""

import contextlib
import io
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tokenloom_proto.v1 import shard_pb2 as pb

if TYPE_CHECKING:  # PyAV is optional, and images do not need it
    from av.container import InputContainer

IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]  # some of Pillow's others run programs
CONTAINERS = "mov,matroska,avi,mpegts,gif,ogg,wav,flac,mp3,aac,aiff"  # some of FFmpeg's others open files and URLs
WHITES = {"F": [1, 255], "I": [255, 65535]}  # the usual scales of floats and of 32-bit integers
MAX_ASPECT = 200  # processors scale the short side up
VIDEO_PIXELS = 2**26  # of all the frames that are taken; larger ones are scaled down
MIN_SOUND_S = 0.1
DECODING_S = 120
PADDING_S = 0.5  # what an encoder may have added to the length of a video or a sound

Image.MAX_IMAGE_PIXELS = None  # ours applies


@dataclass(frozen=True)
class Video:
    """The frames that were taken from a video."""

    frames: list[Image.Image]
    indices: list[int]  # of these among all
    num_frames: int  # in the file
    fps: float


def read_image(data: bytes, limits: pb.MediaLimits, shrink_to: int = 0) -> Image.Image:
    """Give the image upright, in RGB, and on white where it is transparent."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        _check_size(*image.size, limits)
        image.load()
    except (OSError, SyntaxError, EOFError, RuntimeError):  # each of Pillow's readers fails in its own way
        raise ValueError(_why_unreadable(data)) from None
    with contextlib.suppress(Exception):  # it turns the pixels, and then writes the tags anew, which a bad one breaks
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if shrink_to:
        image.thumbnail((shrink_to, shrink_to))
    return image


def _why_unreadable(data: bytes) -> str:
    for name in IMAGE_FORMATS:
        _, has_signature = Image.OPEN.get(name, (None, None))
        if has_signature and has_signature(data[:16]):
            return f"it starts as {name} does, but is truncated, damaged or a variant that cannot be read"
    return f"it is none of {', '.join(IMAGE_FORMATS)}"


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of wider samples, which Pillow would only clip. 32-bit files do not say what is white."""
    samples = np.asarray(image)
    whites = WHITES.get(image.mode, [65535])
    lowest = samples.min()
    highest = samples.max()
    fitting = [white for white in whites if lowest >= -0.01 * white and highest <= 1.01 * white]  # with 1% of slack
    if not fitting:
        ranges = " or ".join(f"0 to {white}" for white in whites)
        raise ValueError(f"its samples go from {lowest:g} to {highest:g}, not {ranges}; save it with 8 or 16 bits")
    levels = samples.astype(np.float32)
    levels *= 255 / fitting[0]
    grey = levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def read_video(data: bytes, limits: pb.MediaLimits, frames_per_s: int) -> Video:
    """Take `frames_per_s` frames from each second, or as many as the limits allow, evenly from first to last."""
    num_frames, fps = _measure_video(data, limits)
    _check_length(num_frames / fps, limits.max_seconds)
    wanted = round(frames_per_s * num_frames / fps)
    count = max(1, min(wanted, limits.max_frames, num_frames))
    indices = np.linspace(0, num_frames - 1, count, dtype=int).tolist()
    frames = _decode_frames(data, limits, indices, num_frames)
    if not frames:
        raise ValueError("it has no frames")
    return Video(frames, indices[: len(frames)], num_frames, fps)


def _measure_video(data: bytes, limits: pb.MediaLimits) -> tuple[int, float]:
    """Give the number of frames and their rate, by counting packets. Many files do not say, or say it wrongly."""
    with _open(data, limits, "video") as container:
        stream = container.streams.video[0]
        _check_size(stream.width, stream.height, limits)
        num_frames = 0
        first = math.inf
        last = -math.inf
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                stamp = packet.pts if packet.pts is not None else (packet.dts or 0)
                num_frames += 1
                first = min(first, stamp)
                last = max(last, stamp)
        span_s = (last - first) * float(stream.time_base or 0)
        fps = (num_frames - 1) / span_s if span_s > 0 else float(stream.guessed_rate or 1)
    return num_frames, round(fps, 2) or 0.01  # never 0, which would be divided by


def _decode_frames(data: bytes, limits: pb.MediaLimits, indices: list[int], num_frames: int) -> list[Image.Image]:
    """Give the frames at `indices`, upright, and scaled down to VIDEO_PIXELS in all. A short file gives fewer."""
    frames: list[Image.Image] = []
    with _open(data, limits, "video") as container:
        stream = container.streams.video[0]
        stream.codec_context.options = {"max_pixels": str(limits.max_pixels)}  # a later frame may be larger
        stream.thread_type = "AUTO"
        scale = min(1, math.sqrt(VIDEO_PIXELS / (len(indices) * stream.width * stream.height)))
        width = math.ceil(stream.width * scale)
        height = math.ceil(stream.height * scale)
        for index, frame in zip(_count_in_time(num_frames), container.decode(stream), strict=False):
            if index == indices[len(frames)]:
                pixels = frame.to_ndarray(width=width, height=height, format="rgb24")
                frames.append(Image.fromarray(pixels).rotate(frame.rotation, expand=True))
                if len(frames) == len(indices):
                    break
    return frames


def read_sound(data: bytes, limits: pb.MediaLimits, rate: int, longest_s: int) -> NDArray[np.float32]:
    """Give the mean of the sound's channels, at `rate` samples a second."""
    from av import AudioResampler

    resampler = AudioResampler("fltp", rate=rate)
    parts = []
    num_samples = 0
    with _open(data, limits, "audio") as container:
        for frame in container.decode(audio=0):
            num_samples += frame.samples
            _check_length(num_samples / frame.sample_rate, min(limits.max_seconds, longest_s))
            parts += resampler.resample(frame)
    parts += resampler.resample(None)  # what it still holds
    arrays = [part.to_ndarray() for part in parts]  # each is [channels, samples]
    if sum(array.shape[1] for array in arrays) < MIN_SOUND_S * rate:
        raise ValueError(f"it lasts less than {MIN_SOUND_S} s")
    return np.asarray(np.concatenate(arrays, 1).mean(0), np.float32)


def _open(data: bytes, limits: pb.MediaLimits, kind: str) -> "InputContainer":
    import av

    options = {"format_whitelist": CONTAINERS, "max_pixels": str(limits.max_pixels)}
    try:
        container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    except av.FFmpegError:
        raise ValueError("it is damaged, or in no format that is known here") from None
    if not getattr(container.streams, kind):
        container.close()
        raise ValueError(f"it has no {kind} track")
    return container


def _count_in_time(count: int) -> Iterator[int]:
    """Count as `range` does, but give up after DECODING_S."""
    deadline = time.monotonic() + DECODING_S
    for index in range(count):
        if time.monotonic() > deadline:
            raise ValueError(f"it takes over {DECODING_S} s to decode")
        yield index


def _check_size(width: int, height: int, limits: pb.MediaLimits) -> None:
    if not 0 < width * height <= limits.max_pixels:
        raise ValueError(f"it has {width}x{height} pixels; the limit is {limits.max_pixels}")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise ValueError(f"it has {width}x{height} pixels; a side may be {MAX_ASPECT} times as long as the other")


def _check_length(seconds: float, limit: int) -> None:
    if seconds > limit + PADDING_S:
        raise ValueError(f"it lasts over the limit of {limit} s")
