"""A prompt's images, videos and sounds: has the shard encode them, and puts the results in their places."""

import contextlib
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, Overloaded
from tokenloom_proto.transport import MAX_MESSAGE_BYTES
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.media_sources import Sources
from tokenloom_router.request import Media, Request, ValidRequest
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import off_loop
from tokenloom_text.tokenizer import Tokenizer

MAX_PROMPT_BYTES = MAX_MESSAGE_BYTES // 2  # of embeddings; a sequence travels in one message


@dataclass(frozen=True)
class Measured:
    asked: pb.EncodeRequest
    size: pb.EncodeResponse


class Shards(Protocol):
    """The replicas that have the media encoders."""

    def require_info(self) -> pb.InfoResponse: ...
    async def ask_one(self, method: str, request: object, key: Hashable) -> Any: ...


class MediaRoom:
    """The memory that all open calls share for their files and embeddings."""

    def __init__(self, shards: Shards, tokenizer: Tokenizer, settings: RouterSettings) -> None:
        self.shards, self.tokenizer, self.settings = shards, tokenizer, settings
        self.sources = Sources(settings)
        self.free_bytes = settings.max_media_memory


class MediaJob:
    """The media of one call. Close it in the end."""

    def __init__(self, room: MediaRoom) -> None:
        self._room = room
        self._held_bytes = 0
        self._measured: dict[Media, Measured] = {}

    def close(self) -> None:
        self._room.free_bytes += self._held_bytes
        self._held_bytes = 0
        self._measured.clear()

    async def expand(self, request: Request) -> Request:
        """With each marker replaced by what the model's processor writes there. No tower runs yet."""
        if not request.media:
            return request
        info, settings, rows = self._room.shards.require_info(), self._room.settings, 0
        most = min(info.limits.max_total_tokens, MAX_PROMPT_BYTES // (4 * info.hidden_size))
        for number, media in _numbered(request):
            rules.check_modality(media.kind, info, request.names.get(media.field, media.field))
            with _blamed(request, media, number):
                if len(request.media) > settings.max_media_items:
                    raise InvalidRequest(
                        f"a prompt may have {settings.max_media_items} items, got {len(request.media)}"
                    )
                allowed = settings.limit_mm_per_prompt.get(media.kind, number)
                if number > allowed:
                    raise InvalidRequest(f"the server's --limit-mm-per-prompt allows {allowed} of that kind")
                rows += (await self._measure(media)).size.num_placeholders
                if rows > most:
                    raise InvalidRequest(f"with it the media take {rows} tokens, and there is room for {most}")
        self._hold(4 * info.hidden_size * rows * (1 + request.n))  # each sequence is a copy
        return await off_loop(self._expanded, request, info.modalities)

    async def embed(self, valid: ValidRequest) -> None:
        """Gives the sequence of an expanded request its embeddings."""
        request, sequence = valid.request, valid.sequence
        if not request.media:
            return
        try:
            placed = await off_loop(self._place, request, sequence)
            del sequence.embeddings[:]
            for (number, media), places in zip(_numbered(request), placed, strict=True):
                with _blamed(request, media, number):
                    for span in (await self._encode(media, self._measured[media].asked)).embeddings:
                        span.start = places[span.start]
                        sequence.embeddings.append(span)
            sequence.embeddings.sort(key=lambda span: span.start)
            await off_loop(rules.check_sequence, sequence, self._room.shards.require_info())
        except InvalidRequest as error:
            raise error.renamed(request.names) from None

    async def _measure(self, media: Media) -> Measured:
        if media not in self._measured:
            settings = self._room.settings
            limits = pb.MediaLimits(
                max_pixels=settings.max_media_pixels,
                max_seconds=settings.max_media_seconds,
                max_frames=settings.max_video_frames,
            )
            data = await self._room.sources.read(media.source, self._hold)
            asked = pb.EncodeRequest(
                kind=media.kind, data=data, limits=limits, shrink_to=media.shrink_to, measure_only=True
            )
            self._measured[media] = Measured(asked, await self._encode(media, asked))
            asked.measure_only = False
        return self._measured[media]

    async def _encode(self, media: Media, asked: pb.EncodeRequest) -> pb.EncodeResponse:
        response: pb.EncodeResponse = await self._room.shards.ask_one("Encode", asked, media.source)
        return response

    def _expanded(self, request: Request, modalities: Mapping[str, pb.Modality]) -> Request:
        """Its media are then in the prompt's order."""
        prompt, tokenizer, is_text = request.prompt, self._room.tokenizer, isinstance(request.prompt, str)
        markers, wanted = {media.kind: modalities[media.kind].marker for media in request.media}, self._count(request)
        if not is_text and len(wanted) == len(markers) and wanted <= Counter(prompt):
            return request  # the caller's own processor has expanded the ids
        pattern = f"({'|'.join(map(re.escape, markers.values()))})"
        pieces: list[Any] = re.split(pattern, prompt) if isinstance(prompt, str) else prompt
        waiting: dict[object, Iterator[Media]] = {}
        for kind, marker in markers.items():
            key = marker if is_text else tokenizer.token_id(marker)
            items = [media for media in request.media if media.kind == kind]
            if (count := pieces.count(key)) != len(items):
                problem = f"must have one {marker} for each {kind}, but has {count} for {len(items)}"
                raise InvalidRequest(problem, "prompt").renamed(request.names)
            waiting[key] = iter(items)
        order, expanded = list[Media](), list[Any]()
        for piece in pieces:
            if piece in waiting:
                order.append(next(waiting[piece]))
                text = self._measured[order[-1]].size.text
                expanded += [text] if is_text else tokenizer.encode(text, False)
            else:
                expanded.append(piece)
        return replace(request, prompt="".join(expanded) if is_text else expanded, media=order)

    def _count(self, request: Request) -> Counter[int]:
        """Of each placeholder."""
        sizes = [self._measured[media].size for media in request.media]
        return sum((Counter({size.placeholder_id: size.num_placeholders}) for size in sizes), Counter())

    def _place(self, request: Request, sequence: pb.Sequence) -> list[list[int]]:
        """For each item, where its placeholders are."""
        found = {}
        for id_, count in self._count(request).items():
            places = [place for place, other in enumerate(sequence.prompt_ids) if other == id_]
            if len(places) < count:
                raise InvalidRequest("would cut into the prompt's media", "truncate")
            if len(places) > count:
                raise InvalidRequest(f"has {self._room.tokenizer.spelling(id_)} where no media belong", "prompt")
            found[id_] = iter(places)
        sizes = [self._measured[media].size for media in request.media]
        placed = [list(islice(found[size.placeholder_id], size.num_placeholders)) for size in sizes]
        if 0 < sequence.logprobs.prompt_from <= max(places[-1] for places in placed):
            raise InvalidRequest("cannot score a prompt's media, nor what precedes them", "logprobs.prompt_from")
        return placed

    def _hold(self, num_bytes: int) -> None:
        limit = self._room.settings.max_media_memory
        if self._held_bytes + num_bytes > limit:
            raise InvalidRequest(f"The request's media and their embeddings are over the limit of {limit} bytes")
        if num_bytes > self._room.free_bytes:
            raise Overloaded(f"Model is overloaded: the media of open requests take {limit} bytes")
        self._room.free_bytes -= num_bytes
        self._held_bytes += num_bytes


def _numbered(request: Request) -> Iterator[tuple[int, Media]]:
    counts = Counter[str]()
    for media in request.media:
        counts[media.kind] += 1
        yield counts[media.kind], media


@contextlib.contextmanager
def _blamed(request: Request, media: Media, number: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        problem = f"has {media.kind} {number}, which cannot be used: {error}"
        raise InvalidRequest(problem, media.field).renamed(request.names) from None
