"""A prompt's images, videos and sounds: has the shard encode them, and puts the results in their places."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol, TypeVar

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, Overloaded
from tokenloom_proto.transport import MAX_MEDIA_EMBEDDING_BYTES
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.memory_pool import MemoryPool
from tokenloom_router.prompts.media_sources import Sources
from tokenloom_router.request import Media, Request, ValidRequest
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import off_loop
from tokenloom_text.tokenizer import Tokenizer

FLOAT_BYTES = 4

Piece = TypeVar("Piece", str, int)  # of a prompt: a stretch of its text, or a token id


class TooMuchMedia(InvalidRequest):
    """A prompt's media are over a limit on all of them together, so one with fewer may pass."""


@dataclass(frozen=True)
class _Measured:
    """An item that has been read, and whose size in tokens the shard has told."""

    encode_request: pb.EncodeRequest  # asks for its embeddings
    size: pb.EncodeResponse


class Shards(Protocol):
    """The replicas that have the media encoders."""

    def require_info(self) -> pb.InfoResponse: ...
    async def ask_one(self, method: str, request: object, key: Hashable) -> Any: ...


class MediaRoom:
    """What all of a model's media jobs share. It owns the count of memory that their files and embeddings take."""

    def __init__(self, shards: Shards, tokenizer: Tokenizer, settings: RouterSettings) -> None:
        self.shards = shards
        self.tokenizer = tokenizer
        self.settings = settings
        self.sources = Sources(settings)
        self.memory = MemoryPool(settings.max_media_memory)


class MediaJob:
    """Prepares the media of one submission, and holds their memory until it is closed.

    There are two steps, with validation between them, so that no encoder runs for a request that is then refused.
    `expand` gives each item its placeholder tokens in the prompt, and `embed` gives those their embeddings.
    """

    def __init__(self, room: MediaRoom, tenant: str = "") -> None:
        self._room = room
        self._tenant = tenant
        self._held_bytes = 0
        self._measured: dict[Media, _Measured] = {}

    def close(self) -> None:
        self._room.memory.release(self._tenant, self._held_bytes)
        self._held_bytes = 0
        self._measured.clear()

    async def expand(self, request: Request) -> Request:
        """Returns the request with each marker replaced by what the model's processor writes there."""
        if not request.media:
            return request
        info = self._room.shards.require_info()
        token_bytes = FLOAT_BYTES * info.hidden_size * (1 + info.num_deepstack_layers)
        max_tokens = min(info.limits.max_total_tokens, MAX_MEDIA_EMBEDDING_BYTES // token_bytes)
        num_tokens = 0
        for number, media in _numbered(request):
            rules.check_modality(media.kind, info, request.names.get(media.field, media.field))
            with _blamed(request, media, number):
                self._check_counts(request, media, number)
                measured = await self._measure(media)
                num_tokens += measured.size.num_placeholders
                if num_tokens > max_tokens:
                    problem = f"with it the media take {num_tokens} tokens, and there is room for {max_tokens}"
                    raise TooMuchMedia(problem)
        num_copies = 1 + request.n  # each sequence has its own
        self._hold(token_bytes * num_tokens * num_copies)
        return await off_loop(self._expanded, request, info.modalities)

    async def embed(self, valid: ValidRequest) -> None:
        """Gives the sequence of an expanded request its embeddings, in place of any that it has."""
        request = valid.request
        sequence = valid.sequence
        if not request.media:
            return
        try:
            positions_of_items = await off_loop(self._find_placeholders, request, sequence)
            del sequence.embeddings[:]
            for (number, media), positions in zip(_numbered(request), positions_of_items, strict=True):
                with _blamed(request, media, number):
                    encoded = await self._encode(media, self._measured[media].encode_request)
                for span in encoded.embeddings:
                    span.start = positions[span.start]  # the shard counts only the item's own placeholders
                    sequence.embeddings.append(span)
            sequence.embeddings.sort(key=lambda span: span.start)
            await off_loop(rules.check_sequence, sequence, self._room.shards.require_info())
        except InvalidRequest as error:
            raise error.renamed(request.names) from None

    def _check_counts(self, request: Request, media: Media, number: int) -> None:
        settings = self._room.settings
        if len(request.media) > settings.max_media_items:
            raise TooMuchMedia(f"a prompt may have {settings.max_media_items} items, got {len(request.media)}")
        allowed = settings.limit_mm_per_prompt.get(media.kind)
        if allowed is not None and number > allowed:
            raise TooMuchMedia(f"the server's --limit-mm-per-prompt allows {allowed} of that kind")

    async def _measure(self, media: Media) -> _Measured:
        if media not in self._measured:
            settings = self._room.settings
            limits = pb.MediaLimits(
                max_pixels=settings.max_media_pixels,
                max_seconds=settings.max_media_seconds,
                max_frames=settings.max_video_frames,
            )
            data = await self._room.sources.read(media.source, self._hold)
            encode_request = pb.EncodeRequest(
                kind=media.kind, data=data, limits=limits, shrink_to=media.shrink_to, measure_only=True
            )
            size = await self._encode(media, encode_request)
            encode_request.measure_only = False
            self._measured[media] = _Measured(encode_request, size)
        return self._measured[media]

    async def _encode(self, media: Media, encode_request: pb.EncodeRequest) -> pb.EncodeResponse:
        response: pb.EncodeResponse = await self._room.shards.ask_one("Encode", encode_request, media.source)
        return response

    def _expanded(self, request: Request, modalities: Mapping[str, pb.Modality]) -> Request:
        """The result has its media in the prompt's order."""
        tokenizer = self._room.tokenizer
        markers = {media.kind: modalities[media.kind].marker for media in request.media}
        self_framing = [modalities[kind] for kind in markers if modalities[kind].replaces_framed]
        if isinstance(request.prompt, str):
            text = request.prompt
            for modality in self_framing:
                text = text.replace(modality.framed, modality.marker)
            any_marker = "|".join(map(re.escape, markers.values()))
            pieces = _with_media(re.split(f"({any_marker})", text), markers, request, str)
            text = "".join(self._measured[one].size.text if isinstance(one, Media) else one for one in pieces)
            return replace(request, prompt=text, media=[one for one in pieces if isinstance(one, Media)])

        placeholders = self._count_placeholders(request)
        if len(placeholders) == len(markers) and placeholders <= Counter(request.prompt):
            return request  # the caller's own processor has expanded the ids
        given_ids = list(request.prompt)
        for modality in self_framing:
            framed = tokenizer.encode(modality.framed, False)
            given_ids = _replace_ids(given_ids, framed, tokenizer.encode(modality.marker, False))
        ids: list[int] = []
        ordered_media = []
        for one in _with_media(given_ids, markers, request, tokenizer.token_id):
            if isinstance(one, Media):
                ordered_media.append(one)
                ids += tokenizer.encode(self._measured[one].size.text, False)
            else:
                ids.append(one)
        return replace(request, prompt=ids, media=ordered_media)

    def _count_placeholders(self, request: Request) -> Counter[int]:
        """Returns how many of each placeholder token the request's media take."""
        counts = Counter[int]()
        for media in request.media:
            size = self._measured[media].size
            counts += Counter({size.placeholder_id: size.num_placeholders})
        return counts

    def _find_placeholders(self, request: Request, sequence: pb.Sequence) -> list[list[int]]:
        """Returns, for each item, the positions of its placeholders in the validated prompt."""
        untaken = {}  # positions, by the placeholder's id
        for placeholder_id, count in self._count_placeholders(request).items():
            positions = [position for position, id_ in enumerate(sequence.prompt_ids) if id_ == placeholder_id]
            if len(positions) < count:
                raise InvalidRequest("would cut into the prompt's media", "truncate")
            if len(positions) > count:
                spelling = self._room.tokenizer.spelling(placeholder_id)
                raise InvalidRequest(f"has {spelling} where no media belong", "prompt")
            untaken[placeholder_id] = iter(positions)
        sizes = [self._measured[media].size for media in request.media]
        positions_of_items = [list(islice(untaken[size.placeholder_id], size.num_placeholders)) for size in sizes]
        if 0 < sequence.logprobs.prompt_from <= max(positions[-1] for positions in positions_of_items):
            raise InvalidRequest("cannot score a prompt's media, nor what precedes them", "logprobs.prompt_from")
        return positions_of_items

    def _hold(self, num_bytes: int) -> None:
        limit = self._room.settings.max_media_memory
        if self._held_bytes + num_bytes > limit:
            raise TooMuchMedia(f"The request's media and their embeddings are over the limit of {limit} bytes")
        if not self._room.memory.try_hold(self._tenant, num_bytes, self._held_bytes):
            raise Overloaded(f"Model is overloaded: the media of open requests take {limit} bytes")
        self._held_bytes += num_bytes


def _with_media(
    pieces: list[Piece], markers: Mapping[str, str], request: Request, as_piece: Callable[[str], Piece | None]
) -> list[Piece | Media]:
    """Returns a prompt's pieces, with the next item of its kind in each marker's place.

    `markers` has the marker of each kind, and `as_piece` says which piece a marker is.
    """
    unplaced: dict[Piece | None, Iterator[Media]] = {}
    for kind, marker in markers.items():
        marker_piece = as_piece(marker)
        items = [media for media in request.media if media.kind == kind]
        num_markers = 0 if marker_piece is None else pieces.count(marker_piece)
        if num_markers != len(items):
            problem = f"must have one {marker} for each {kind}, but has {num_markers} for {len(items)}"
            raise InvalidRequest(problem, "prompt").renamed(request.names)
        unplaced[marker_piece] = iter(items)
    return [next(unplaced[piece]) if piece in unplaced else piece for piece in pieces]


def _replace_ids(ids: list[int], old: list[int], new: list[int]) -> list[int]:
    """Does for token ids what `str.replace` does for text."""
    replaced: list[int] = []
    for id_ in ids:
        replaced.append(id_)
        if id_ == old[-1] and replaced[-len(old) :] == old:
            replaced[-len(old) :] = new
    return replaced


def _numbered(request: Request) -> Iterator[tuple[int, Media]]:
    """Yields each item with its number among those of its kind, from 1."""
    counts = Counter[str]()
    for media in request.media:
        counts[media.kind] += 1
        yield counts[media.kind], media


@contextlib.contextmanager
def _blamed(request: Request, media: Media, number: int) -> Iterator[None]:
    """Has a refusal within this name the item."""
    try:
        yield
    except InvalidRequest as error:
        problem = f"has {media.kind} {number}, which cannot be used: {error}"
        kind = TooMuchMedia if isinstance(error, TooMuchMedia) else InvalidRequest
        raise kind(problem, media.field).renamed(request.names) from None
