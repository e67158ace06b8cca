"""Tokenizes a prompt at a cost that the model's context bounds, however long a text a client sends."""

from array import array
from collections.abc import Sequence
from typing import Literal

from tokenloom_text.tokenizer import Tokenizer


def encode_prompt(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, context: int, cut_side: Literal["left", "right"] | None
) -> Sequence[int] | None:
    """Give the ids of as much of the text as could fit into `context` tokens. There may still be more ids than that.

    A text that is too long to fit with even the longest tokens loses characters on `cut_side`. If that is None, it may
    not be cut, and the result is None.
    """
    max_characters = context * tokenizer.longest_token
    if len(text) > max_characters:
        if cut_side is None:
            return None
        text = text[-max_characters:] if cut_side == "left" else text[:max_characters]
    return array("I", tokenizer.each_id(text, add_special_tokens))
