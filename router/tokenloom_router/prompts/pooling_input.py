"""The tokens of a text, or of a pair of texts, that is to be pooled."""

from dataclasses import dataclass
from typing import Literal

from tokenloom_proto.errors import TooLong
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.request import Pooling
from tokenloom_text.tokenizer import Tokenizer

Side = Literal["left", "right"]
COMPARED_CHARACTERS = 100_000
# Spaces and unknown words can make few tokens of any number of characters, and each takes memory to tokenize.
MAX_CHARACTERS = 250_000
MAX_CHARACTERS_PER_TOKEN = 16  # applies if the model's limit is so long that this allows more


def max_characters(token_limit: int) -> int:
    """Returns how much of one text is ever read."""
    return max(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * token_limit)


def tokenize(
    text: str | list[int], how: Pooling, tokenizer: Tokenizer, has_specials: bool, limit: int, side: Side | None
) -> tuple[list[int], pb.Pooling]:
    """Cuts to `limit` on `side`, if that is given."""
    reader = _Reader(how, tokenizer, limit, side)
    texts: list[tuple[str, str]] = []  # each with what precedes it
    head: list[int] = []  # the instruction's tokens, which no cut takes

    def cut(index: int, length: int) -> list[int]:
        ids = parts[index]
        if side != "left" or length >= len(ids):
            return ids[:length]
        kept = head[:length] if index == 0 else []
        return kept + ids[len(ids) - length + len(kept) :]

    if isinstance(text, str):
        texts.append((how.instruction, text))
        if how.second_text is not None:
            texts.append(("", how.second_text))
        head = reader.start(how.instruction.rstrip(), "")
        parts = []
        for index, (prefix, one) in enumerate(texts):
            most = how.text_limits[index]
            if len(one) > max_characters(limit) and side is None and not most:
                raise _too_long(f"{max_characters(limit)} characters", how.remedy)
            parts.append(reader.kept_end(prefix, one))
            if most:
                parts[index] = cut(index, most + len(head) if index == 0 else most)
    else:
        parts = [text]
        has_specials = False
    frame = tokenizer.frame(len(parts), has_specials)
    room = limit - frame.num_specials
    if sum(map(len, parts)) > room:
        if side is None or room < 0:
            raise _too_long(f"{limit} tokens", how.remedy if side is None else "")
        # The longer text is cut first, and keeps the odd token.
        lengths = list(map(len, parts))
        if len(parts) == 2 and min(lengths) > limit:  # neither was read to its end
            lengths = [len(reader.start(prefix, one)) for prefix, one in texts]
        shorter = lengths.index(min(lengths))
        kept = min(len(parts[shorter]), room // len(parts))
        parts = [cut(i, kept if i == shorter else room - kept) for i in range(len(parts))]

    asked = pb.Pooling()
    asked.CopyFrom(how.asked)
    ids, asked.second_segment = frame.fill(parts)
    if how.skips_instruction and how.instruction and isinstance(text, str):
        skipped = len(frame.specials[0]) + len(tokenizer.encode(how.instruction, False))
        asked.skip_tokens = max(0, min(skipped, len(ids) - 1))
    return ids, asked


def _too_long(limit: str, remedy: str) -> TooLong:
    advice = f"; to have it cut, {remedy}" if remedy else ""
    return TooLong(f"is over the limit of {limit}{advice}", "prompt")


@dataclass(frozen=True)
class _Reader:
    """Tokenizes only as much of a text as is needed. Its lists are shared, so they must not be changed."""

    how: Pooling
    tokenizer: Tokenizer
    limit: int
    side: Side | None

    def kept_end(self, prefix: str, text: str) -> list[int]:
        """Returns all the text's tokens, or well over the limit of them from the end that a cut would keep."""
        key = ("end", prefix, text)
        if key not in self.how.recent_ids:
            is_tail = self.side == "left"
            most = max_characters(self.limit)
            readable = self._cased(prefix + (text[-most:] if is_tail else text[:most]))
            self.how.recent_ids[key] = self.tokenizer.encode_end(readable, self.limit, is_tail)
        return self.how.recent_ids[key]

    def start(self, prefix: str, text: str) -> list[int]:
        """Returns the tokens of enough of the text to tell which of two is the longer."""
        key = ("start", prefix, text)
        if key not in self.how.recent_ids:
            readable = self._cased(prefix + text[:COMPARED_CHARACTERS])[:COMPARED_CHARACTERS]
            self.how.recent_ids[key] = self.tokenizer.encode(readable, False) if readable else []
        return self.how.recent_ids[key]

    def _cased(self, text: str) -> str:
        return text.lower() if self.how.is_lowered else text
