"""The tokens of a text, or of a pair of texts, that is to be pooled."""

from dataclasses import dataclass, field
from typing import Literal

from tokenloom_proto.errors import TooLong
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_text.tokenizer import Tokenizer

Side = Literal["left", "right"]
COMPARED_CHARACTERS = 100_000


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """What a `Request` has beside its prompt, if it pools."""

    asked: pb.Pooling = field(default_factory=pb.Pooling)
    second_text: str | None = None
    instruction: str = ""  # precedes the text
    skips_instruction: bool = False  # it is read, but left out of the result
    is_lowered: bool = False
    text_limits: tuple[int, int] = (0, 0)  # tokens to which each text is cut, special ones aside; 0: no limit
    truncate_hint: str = ""  # how the dialect asks for truncation


def tokenize(
    text: str | list[int], how: Pooling, tokenizer: Tokenizer, has_specials: bool, limit: int, side: Side | None
) -> tuple[list[int], pb.Pooling]:
    """Cuts to `limit` on `side`, if that is given."""
    asked = pb.Pooling()
    asked.CopyFrom(how.asked)
    head: list[int] = []  # the instruction's tokens, which no cut takes

    def cut(index: int, length: int) -> list[int]:
        ids, kept = parts[index], [] if index else head[:length]
        return kept + ids[len(ids) - length + len(kept) :] if side == "left" and length < len(ids) else ids[:length]

    if isinstance(text, str):
        texts = [
            how.instruction.rstrip(),
            how.instruction + text,
            *([] if how.second_text is None else [how.second_text]),
        ]
        instruction, *texts = map(str.lower, texts) if how.is_lowered else texts
        head = tokenizer.encode(instruction, False) if instruction else []
        parts = [tokenizer.encode_end(one, limit, side == "left") for one in texts]
        for index, most in enumerate(how.text_limits[: len(parts)]):
            parts[index] = cut(index, most + len(head) * (index == 0)) if most else parts[index]
    else:
        parts, texts, has_specials = [text], [], False
    frame = tokenizer.frame(len(parts), has_specials)
    room = limit - frame.num_specials
    if sum(map(len, parts)) > room:
        if side is None or room < 0:
            hint = f"; {how.truncate_hint} to cut it" * bool(how.truncate_hint and side is None)
            raise TooLong(f"is over the limit of {limit} tokens{hint}", "prompt")
        # The longer text is cut first, and keeps the odd token.
        lengths = list(map(len, parts))
        if len(parts) == 2 and min(lengths) > limit:  # neither was read to its end
            lengths = [len(tokenizer.encode(one[:COMPARED_CHARACTERS], False)) for one in texts]
        shorter = lengths.index(min(lengths))
        kept = min(len(parts[shorter]), room // len(parts))
        parts = [cut(i, kept if i == shorter else room - kept) for i in range(len(parts))]
    ids, asked.second_segment = frame.fill(parts)
    if how.skips_instruction and how.instruction and isinstance(text, str):
        skipped = len(frame.specials[0]) + len(tokenizer.encode(how.instruction, False))
        asked.skip_tokens = max(0, min(skipped, len(ids) - 1))
    return ids, asked
