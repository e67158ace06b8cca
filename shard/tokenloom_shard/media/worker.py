"""Runs decoding and the media encoder beside the step loop, one item at a time each, and remembers their results."""

import asyncio
import contextlib
import hashlib
import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from cachetools import LRUCache

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.reader import Checkpoint, choose_dtype
from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.media.families import FAMILIES
from tokenloom_shard.model.checksums import Checksums
from tokenloom_shard.settings import ShardSettings
from tokenloom_text.files import read_json

if TYPE_CHECKING:  # it imports transformers, which takes seconds
    from tokenloom_shard.media.encoder import MediaEncoder

log = logging.getLogger(__name__)

CACHE_BYTES = 2**29  # for embeddings, and again for pixels that await the encoder
MAX_ERROR_CHARACTERS = 500


class PreparedItem(NamedTuple):
    """An item that has been decoded and processed, and awaits the encoder."""

    measured: pb.EncodeResponse  # without embeddings
    inputs: dict[str, torch.Tensor]

    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs.values())


class MediaWorker:
    """Owns a model's media encoder, the threads that run it, and the caches of its results, which go by content.

    If the encoder cannot be used, `info` says why, and the model still serves text. Once the shard serves, only the
    gRPC thread touches the caches.
    """

    def __init__(self, folder: Path, settings: ShardSettings, device: Device) -> None:
        self.info = pb.InfoResponse()  # its part of the shard's
        self._settings = settings
        self._device = device
        self._results = LRUCache[bytes, pb.EncodeResponse](CACHE_BYTES, pb.EncodeResponse.ByteSize)
        self._prepared = LRUCache[bytes, PreparedItem](CACHE_BYTES, PreparedItem.num_bytes)
        # Each kind of media has a thread to be decoded on, so that an image does not wait for a video.
        self._decoder_threads = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1))
        cores = machine.usable_cores()  # a pinned rank has fewer than its group
        num_threads = min(settings.num_threads or cores, cores)
        self._encoder_thread = ThreadPoolExecutor(1, "media encoder", _set_up_thread, (num_threads,))
        self._encoding = asyncio.Lock()
        self._encoder: MediaEncoder | None = None
        try:
            self._encoder = self._load(folder)
            self.info = pb.InfoResponse(modalities=self._encoder.modalities, media_refusal=self._encoder.refusal)
        except Exception as error:  # transformers raises every kind
            self.info.media_refusal = " ".join(str(error).split())[:MAX_ERROR_CHARACTERS]
        self._checksums = Checksums(self._encoder.weights()) if self._encoder and settings.weight_checksums else None

    def working_bytes(self) -> int:
        """Give the GPU memory that the encoder takes for a large item, as measured on a blank one."""
        encoder = self._encoder
        if not encoder or not encoder.modalities or not isinstance(self._device, Gpu):
            return 0
        try:
            measured, inputs = encoder.prepare(encoder.large_item())
            return self._device.peak_bytes(lambda: encoder.embed(inputs, measured.placeholder_id))
        except (ValueError, RuntimeError, InvalidRequest) as error:  # smaller items may still work
            log.warning(f"No memory is kept for media, since a large trial item failed: {str(error)[:200]}")
            return 0

    def settle(self, engine: pb.InfoResponse) -> None:
        """Give the encoder up if the engine cannot use its results, and log the outcome."""
        if refusal := self._why_unusable(engine):
            self._encoder = None
            self.info = pb.InfoResponse(media_refusal=refusal)
        if self.info.modalities:
            log.info(f"The model takes {' and '.join(['text', *sorted(self.info.modalities)])}")
        if self.info.media_refusal:
            which = "Other media" if self.info.modalities else "Media"
            log.warning(f"{which} will be refused: {self.info.media_refusal}")

    async def encode(self, request: pb.EncodeRequest) -> pb.EncodeResponse:
        limits = pb.MediaLimits(**rules.MEDIA_LIMITS)
        limits.MergeFrom(request.limits)
        item = pb.EncodeRequest(kind=request.kind, data=request.data, limits=limits, shrink_to=request.shrink_to)
        key = await asyncio.to_thread(lambda: hashlib.sha256(item.SerializeToString()).digest())
        if request.measure_only:
            return await self._measure(key, item)
        if known := self._results.get(key):
            return known
        await self._encoding.acquire()  # those that wait here hold no pixels, and may then find their result cached
        task = asyncio.create_task(self._embed(key, item))
        task.add_done_callback(lambda _: self._encoding.release())
        return await asyncio.shield(task)  # the encoder cannot be stopped, and a caller that gave up may try again

    def reloaded(self, folder: Path) -> "MediaWorker":
        """Give a worker with another checkpoint's encoder, or raise `InvalidRequest` if that takes other media."""
        if not self._encoder:
            return self
        other = MediaWorker(folder, self._settings, self._device)
        if other.info.modalities != self.info.modalities:
            raise InvalidRequest(
                f"The weights are unchanged. The new ones take other media. {other.info.media_refusal}"
            )
        return other

    async def is_damaged(self) -> bool:
        """Say whether the encoder's weights differ from their checksums, if any were taken."""
        if not self._encoder or not self._checksums:
            return False
        return not await asyncio.to_thread(all, self._checksums.compare(self._encoder.weights()))

    def forget(self) -> None:
        self._results.clear()
        self._prepared.clear()

    def _why_unusable(self, engine: pb.InfoResponse) -> str:
        """Say why the engine cannot take the encoder's embeddings, or give an empty string."""
        if not self._encoder:
            return ""
        if pb.TASK_GENERATE not in engine.tasks:
            return "media cannot be pooled"
        if engine.model_impl == "tokenloom":
            return ""
        if engine.model_impl == "transformers-paged" and not self._encoder.family.needs_own_decoder:
            return ""
        return "its media need tokenloom's own decoder"

    async def _measure(self, key: bytes, item: pb.EncodeRequest) -> pb.EncodeResponse:
        known = self._results.get(key)
        if not known:
            known, _ = await self._prepare(key, item)
        return pb.EncodeResponse(
            text=known.text, placeholder_id=known.placeholder_id, num_placeholders=known.num_placeholders
        )

    async def _prepare(self, key: bytes, item: pb.EncodeRequest) -> PreparedItem:
        assert self._encoder
        if known := self._prepared.get(key):
            return known
        try:
            decoding = self._decoder_threads[item.kind].submit(self._encoder.prepare, item)
            prepared = PreparedItem(*await asyncio.wrap_future(decoding))
        except Exception as error:  # decoders raise every kind on a damaged file
            raise InvalidRequest(str(error)[:MAX_ERROR_CHARACTERS] or type(error).__name__) from None
        with contextlib.suppress(ValueError):  # it is larger than the cache
            self._prepared[key] = prepared
        return prepared

    async def _embed(self, key: bytes, item: pb.EncodeRequest) -> pb.EncodeResponse:
        assert self._encoder
        if known := self._results.get(key):
            return known
        measured, inputs = await self._prepare(key, item)
        try:
            embedding = self._encoder_thread.submit(self._encoder.embed, inputs, measured.placeholder_id)
            spans = await asyncio.wrap_future(embedding)
        except (ValueError, RuntimeError) as error:  # too little memory, or a size that the encoder cannot take
            raise InvalidRequest(str(error)[:MAX_ERROR_CHARACTERS]) from None
        response = pb.EncodeResponse(embeddings=spans)
        response.MergeFrom(measured)
        self._prepared.pop(key, None)
        with contextlib.suppress(ValueError):  # it is larger than the cache
            self._results[key] = response
        return response

    def _load(self, folder: Path) -> "MediaEncoder":
        model_type = read_json(folder / "config.json").get("model_type")
        if model_type not in FAMILIES:
            raise ValueError(f"the towers of model type {model_type!r} are not supported")

        from tokenloom_shard.media.encoder import MediaEncoder

        dtype = torch.float32  # most CPUs emulate narrower types
        if isinstance(self._device, Gpu):
            dtype = choose_dtype(self._settings.dtype, Checkpoint(folder).dtype, self._device)
        return MediaEncoder(folder, FAMILIES[model_type], self._device.torch, dtype)


def _set_up_thread(num_threads: int) -> None:
    """Give the encoder's thread all cores, since torch's count is each thread's own and the step loop's may be 1."""
    torch.get_num_threads()  # or the first operation would set it to what any thread chose last
    torch.set_num_threads(num_threads)
    if torch.cuda.is_initialized():
        torch.cuda.set_stream(torch.cuda.Stream(0))  # so that steps do not queue behind it
