"""Fill-in-the-middle: how each family of models is asked for the text between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom_proto.errors import InvalidRequest
from tokenloom_text.tokenizer import Tokenizer

SUFFIX_SHARE = 0.25  # of a truncated prompt, if the prefix could fill all of it


class _Family(NamedTuple):
    """A family's tokens, as its vocabulary spells them."""

    prefix: str
    suffix: str
    middle: str | None  # None: the reply follows the prefix directly
    ends: str  # those of them that a model has end the reply, as do the three above and its end-of-sequence tokens
    is_suffix_first: bool = False


_FAMILIES = (
    # Qwen, CodeGemma and Granite 4
    _Family(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ends="<|endoftext|> <|fim_pad|> <|repo_name|> <|file_sep|> <|file_separator|>",
    ),
    # StarCoder, Granite Code and Stable Code
    _Family(
        "<fim_prefix>",
        "<fim_suffix>",
        "<fim_middle>",
        ends="<|endoftext|> <fim_pad> <reponame> <repo_name> <filename> <file_sep>",
    ),
    # SantaCoder
    _Family("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ends="<|endoftext|> <fim-pad>"),
    # DeepSeek
    _Family("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ends="<｜end▁of▁sentence｜> <|EOT|>"),
    # Code Llama
    _Family("▁<PRE>", "▁<SUF>", "▁<MID>", ends="▁<EOT>"),
    # GLM
    _Family("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", ends="<|endoftext|>"),
    # Codestral
    _Family("[PREFIX]", "[SUFFIX]", None, ends="[MIDDLE]", is_suffix_first=True),
    # Seed-Coder
    _Family("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", ends="<[end▁of▁sentence]>", is_suffix_first=True),
)


@dataclass(frozen=True)
class InfillFormat:
    """One model's tokens for filling in the middle."""

    prefix_id: int
    suffix_id: int
    middle_ids: list[int]  # one or none
    end_ids: list[int]
    is_suffix_first: bool

    def join(self, start: Sequence[int], prefix: Sequence[int], suffix: Sequence[int], most: int | None) -> list[int]:
        """Returns the prompt, which begins with `start`. To fit `most` tokens, it loses what is far from the gap."""
        if most is not None:
            num_markers = len(self.join(start, (), (), None))
            if most < num_markers:
                raise InvalidRequest(f"must leave room for the {num_markers} tokens that `suffix` adds", "truncate")
            room = most - num_markers
            suffix = suffix[: max(int(room * SUFFIX_SHARE), room - len(prefix))]
            prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]
        if self.is_suffix_first:
            return [*start, self.suffix_id, *suffix, self.prefix_id, *prefix, *self.middle_ids]
        return [*start, self.prefix_id, *prefix, self.suffix_id, *suffix, *self.middle_ids]


def find_infill_format(tokenizer: Tokenizer, vocab_size: int) -> InfillFormat | None:
    """Returns the format of the first family whose tokens the model has."""

    def known_ids(tokens: Sequence[str]) -> list[int]:
        return [id_ for id_ in map(tokenizer.token_id, tokens) if id_ is not None and id_ < vocab_size]

    for family in (*_FAMILIES, *_named_family(tokenizer)):
        markers = [token for token in (family.prefix, family.suffix, family.middle) if token]
        marker_ids = known_ids(markers)
        if len(marker_ids) == len(markers):
            prefix_id, suffix_id, *middle_ids = marker_ids
            end_ids = marker_ids + known_ids(family.ends.split())
            return InfillFormat(prefix_id, suffix_id, middle_ids, end_ids, family.is_suffix_first)
    return None


def _named_family(tokenizer: Tokenizer) -> list[_Family]:
    """Returns the tokens that the model's own files name, as a GGUF file may, if they name all three."""
    prefix, suffix, middle = (
        tokenizer.named_tokens.get(f"fim_{part}_token") for part in ("prefix", "suffix", "middle")
    )
    return [_Family(prefix, suffix, middle, ends="")] if prefix and suffix and middle else []
