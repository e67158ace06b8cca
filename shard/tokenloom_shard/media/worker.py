"""Runs decoding and the towers beside the step loop, one item at a time each, and remembers their results."""

import asyncio
import contextlib
import hashlib
import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from cachetools import LRUCache

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.reader import Checkpoint, choose_dtype
from tokenloom_shard.hardware import machine
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.media.families import FAMILIES
from tokenloom_shard.settings import ShardSettings
from tokenloom_text.files import read_json

if TYPE_CHECKING:
    from tokenloom_shard.media.encoder import Towers

log = logging.getLogger(__name__)

CACHE_BYTES = 2**29  # for embeddings, and again for pixels that await the tower

Prepared = tuple[pb.EncodeResponse, dict[str, torch.Tensor]]


def has_towers(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").keys() & {"vision_config", "audio_config"})


class MediaWorker:
    def __init__(self, folder: Path, settings: ShardSettings, device: Device) -> None:
        """A model whose towers cannot be used still serves text."""
        self.info = pb.InfoResponse()  # its part of the shard's
        self._settings, self._device, self._towers = settings, device, None
        self._results = LRUCache[bytes, pb.EncodeResponse](CACHE_BYTES, pb.EncodeResponse.ByteSize)
        self._prepared = LRUCache[bytes, Prepared](CACHE_BYTES, lambda one: sum(t.nbytes for t in one[1].values()))
        self._decoders = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1))  # images pass videos
        self._turn = asyncio.Lock()
        # Torch's count is each thread's own, and the step loop's may be 1.
        self._tower = ThreadPoolExecutor(1, "tower", _use_threads, (settings.num_threads or machine.usable_cores(),))
        try:
            self._towers = self._load(folder)
            self.info = pb.InfoResponse(modalities=self._towers.modalities, media_refusal=self._towers.refusal)
        except Exception as error:  # transformers raises every kind
            self.info.media_refusal = " ".join(str(error).split())[:500]

    def working_bytes(self) -> int:
        """Give the GPU memory that the towers take for a large item, as measured on a blank one."""
        towers = self._towers
        if not towers or not towers.modalities or not isinstance(self._device, Gpu):
            return 0
        try:
            measured, inputs = towers.prepare(towers.large_item())
            return self._device.peak_bytes(lambda: towers.embed(inputs, measured.placeholder_id))
        except (ValueError, RuntimeError, InvalidRequest) as error:  # smaller items may still work
            log.warning(f"No memory is kept for media, since a large trial item failed: {str(error)[:200]}")
            return 0

    def settle(self, engine: pb.InfoResponse) -> None:
        """Gives the towers up if the engine cannot use their results, and logs the outcome."""
        if towers := self._towers:
            is_plain = not towers.family.is_bidirectional and towers.family.video != "patches"  # placed as text is
            if pb.TASK_GENERATE not in engine.tasks:
                self._towers, self.info = None, pb.InfoResponse(media_refusal="media cannot be pooled")
            elif engine.model_impl not in ["tokenloom", *["transformers-paged"] * is_plain]:
                self._towers, self.info = None, pb.InfoResponse(media_refusal="its media need tokenloom's own decoder")
        if self.info.modalities:
            log.info(f"The model takes {' and '.join(['text', *sorted(self.info.modalities)])}")
        if self.info.media_refusal:
            log.warning(f"Media will be refused: {self.info.media_refusal}")

    async def encode(self, request: pb.EncodeRequest) -> pb.EncodeResponse:
        limits, measures = pb.MediaLimits(**rules.MEDIA_LIMITS), request.measure_only
        limits.MergeFrom(request.limits)
        request = pb.EncodeRequest(kind=request.kind, data=request.data, limits=limits, shrink_to=request.shrink_to)
        key = await asyncio.to_thread(lambda: hashlib.sha256(request.SerializeToString()).digest())
        if measures:
            one = self._results.get(key) or (await self._prepare(key, request))[0]
            return pb.EncodeResponse(
                text=one.text, placeholder_id=one.placeholder_id, num_placeholders=one.num_placeholders
            )
        if known := self._results.get(key):
            return known
        await self._turn.acquire()  # those that wait hold no pixels, and may find their result when their turn comes
        task = asyncio.create_task(self._embed(key, request))
        task.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(task)  # a tower cannot be stopped, and a caller that gave up may try again

    def reloaded(self, folder: Path) -> "MediaWorker":
        """With another checkpoint's towers. Raises `InvalidRequest` if it cannot take the same media."""
        if not self._towers:
            return self
        other = MediaWorker(folder, self._settings, self._device)
        if other.info.modalities != self.info.modalities:
            raise InvalidRequest(
                f"The weights are unchanged. The new ones take other media. {other.info.media_refusal}"
            )
        return other

    def forget(self) -> None:
        self._results.clear()
        self._prepared.clear()

    async def _prepare(self, key: bytes, request: pb.EncodeRequest) -> Prepared:
        assert self._towers
        if not (prepared := self._prepared.get(key)):
            try:
                prepared = await asyncio.wrap_future(self._decoders[request.kind].submit(self._towers.prepare, request))
            except Exception as error:  # so do decoders, on a damaged file
                raise InvalidRequest(str(error)[:500] or type(error).__name__) from None
            with contextlib.suppress(ValueError):  # too large
                self._prepared[key] = prepared
        return prepared

    async def _embed(self, key: bytes, request: pb.EncodeRequest) -> pb.EncodeResponse:
        assert self._towers
        if known := self._results.get(key):
            return known
        measured, inputs = await self._prepare(key, request)
        try:
            spans = await asyncio.wrap_future(self._tower.submit(self._towers.embed, inputs, measured.placeholder_id))
        except (ValueError, RuntimeError) as error:  # too little memory, or a size that the tower cannot take
            raise InvalidRequest(str(error)[:500]) from None
        response = pb.EncodeResponse(embeddings=spans)
        response.MergeFrom(measured)
        self._prepared.pop(key, None)
        with contextlib.suppress(ValueError):
            self._results[key] = response
        return response

    def _load(self, folder: Path) -> "Towers":
        if (model_type := read_json(folder / "config.json").get("model_type")) not in FAMILIES:
            raise ValueError(f"the towers of model type {model_type!r} are not supported")
        from tokenloom_shard.media.encoder import Towers  # takes seconds

        dtype = torch.float32  # most CPUs emulate narrower types
        if isinstance(self._device, Gpu):
            dtype = choose_dtype(self._settings.dtype, Checkpoint(folder).dtype, self._device)
        return Towers(folder, FAMILIES[model_type], self._device.torch, dtype)


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # or the first operation would set it to what any thread chose last
    torch.set_num_threads(count)
    if torch.cuda.is_initialized():
        torch.cuda.set_stream(torch.cuda.Stream(0))  # so that steps do not queue behind it
