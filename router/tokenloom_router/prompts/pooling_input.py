"""The tokens of a text, or of a pair of texts, that is to be pooled."""

from dataclasses import dataclass
from typing import Literal

from tokenloom_proto.errors import TooLong
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.request import Pooling
from tokenloom_text.tokenizer import Tokenizer

Side = Literal["left", "right"]

COMPARED_CHARACTERS = 100_000  # of two long texts, to tell which is the longer
# Spaces and unknown words can make few tokens of any number of characters, and each takes memory to tokenize.
MAX_CHARACTERS = 250_000
MAX_CHARACTERS_PER_TOKEN = 16  # applies if the model's limit is so long that this allows more


def max_characters(token_limit: int) -> int:
    """Returns how much of one text is ever read."""
    return max(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * token_limit)


def tokenize(
    prompt: str | list[int],
    pooling: Pooling,
    tokenizer: Tokenizer,
    add_special_tokens: bool,
    limit: int,
    side: Side | None,
) -> tuple[list[int], pb.Pooling]:
    """Returns an input's tokens, and what to ask the shard for.

    An input of over `limit` tokens is cut on `side`, or refused if that is None.
    """
    reader = _Reader(pooling, tokenizer, limit, side)
    if isinstance(prompt, str):
        segments = reader.read_texts(prompt)
    else:
        segments = [_Segment(prompt)]
        add_special_tokens = False
    frame = tokenizer.frame(len(segments), add_special_tokens)

    asked = pb.Pooling()
    asked.CopyFrom(pooling.asked)
    ids, asked.second_segment = frame.fill(reader.fit(segments, room=limit - frame.num_specials))
    if pooling.skips_instruction and pooling.instruction and isinstance(prompt, str):
        num_skipped = len(frame.specials[0]) + len(tokenizer.encode(pooling.instruction, False))
        asked.skip_tokens = max(0, min(num_skipped, len(ids) - 1))
    return ids, asked


@dataclass(slots=True)
class _Segment:
    """One of an input's one or two texts. Its lists may be shared with other inputs, so they are never changed."""

    ids: list[int]  # the instruction's included
    text: str = ""
    instruction: str = ""
    instruction_ids: list[int] | None = None

    def cut(self, length: int, side: Side | None) -> list[int]:
        """Returns at most `length` tokens. A cut on the left spares the instruction."""
        if side != "left" or length >= len(self.ids):
            return self.ids[:length]
        spared = (self.instruction_ids or [])[:length]
        num_from_end = length - len(spared)
        return spared + self.ids[len(self.ids) - num_from_end :]


@dataclass(frozen=True)
class _Reader:
    """Tokenizes only as much of an input as is needed, and fits it to its limit."""

    pooling: Pooling
    tokenizer: Tokenizer
    limit: int
    side: Side | None

    def read_texts(self, first_text: str) -> list[_Segment]:
        first_limit, second_limit = self.pooling.text_limits
        instruction = self.pooling.instruction
        instruction_ids = self._start_ids(instruction.rstrip(), "")
        first = _Segment(self._read(instruction, first_text, first_limit), first_text, instruction, instruction_ids)
        if first_limit:
            first.ids = first.cut(first_limit + len(instruction_ids), self.side)

        second_text = self.pooling.second_text
        if second_text is None:
            return [first]
        second = _Segment(self._read("", second_text, second_limit), second_text)
        if second_limit:
            second.ids = second.cut(second_limit, self.side)
        return [first, second]

    def fit(self, segments: list[_Segment], room: int) -> list[list[int]]:
        """Returns each segment's tokens, `room` at most in all. The longer is cut first, and keeps the odd token."""
        lengths = [len(segment.ids) for segment in segments]
        if sum(lengths) <= room:
            return [segment.ids for segment in segments]
        if self.side is None or room < 0:
            raise _too_long(f"{self.limit} tokens", self.pooling.remedy if self.side is None else "")
        if len(segments) == 2 and min(lengths) > self.limit:  # neither was read to its end
            lengths = [len(self._start_ids(segment.instruction, segment.text)) for segment in segments]
        shorter = segments[lengths.index(min(lengths))]
        shorter_share = min(len(shorter.ids), room // len(segments))
        longer_share = room - shorter_share
        return [segment.cut(shorter_share if segment is shorter else longer_share, self.side) for segment in segments]

    def _read(self, instruction: str, text: str, text_limit: int) -> list[int]:
        """Returns all the text's tokens, or well over the limit of them from the end that a cut would keep."""
        num_readable = max_characters(self.limit)
        may_be_cut = self.side is not None or text_limit
        if len(text) > num_readable and not may_be_cut:
            raise _too_long(f"{num_readable} characters", self.pooling.remedy)
        recent_ids = self.pooling.recent_ids
        key = ("end", instruction, text)
        if key not in recent_ids:
            keeps_tail = self.side == "left"
            readable = text[-num_readable:] if keeps_tail else text[:num_readable]
            recent_ids[key] = self.tokenizer.encode_end(self._cased(instruction + readable), self.limit, keeps_tail)
        return recent_ids[key]

    def _start_ids(self, instruction: str, text: str) -> list[int]:
        """Returns the tokens of enough of the text to tell which of two is the longer."""
        recent_ids = self.pooling.recent_ids
        key = ("start", instruction, text)
        if key not in recent_ids:
            readable = self._cased(instruction + text[:COMPARED_CHARACTERS])[:COMPARED_CHARACTERS]
            recent_ids[key] = self.tokenizer.encode(readable, False) if readable else []
        return recent_ids[key]

    def _cased(self, text: str) -> str:
        return text.lower() if self.pooling.is_lowered else text


def _too_long(limit: str, remedy: str) -> TooLong:
    advice = f"; to have it cut, {remedy}" if remedy else ""
    return TooLong(f"is over the limit of {limit}{advice}", "prompt")
