"""A model's tokenizer, and the tokens that end its sequences."""

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import tokenizers

from tokenloom_proto.errors import StartupError
from tokenloom_text.control_tokens import Sanitizer
from tokenloom_text.files import named_tokens, read_json, tokenizer_file, tokenizer_json
from tokenloom_text.special_tokens import SpecialTokenLayout
from tokenloom_text.windows import WINDOW_CHARACTERS, Window, windows

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHERS)}


SHORT_DECODE_TOKENS = 1000  # for so few, letting go of the GIL is not worth it


class Tokenizer:
    """Wraps the `tokenizers` library, so that a long text takes little memory and does not hold the GIL.

    It is never changed after loading, apart from its caches, so threads can share it.
    """

    def __init__(self, folder: Path) -> None:
        text = tokenizer_json(folder)
        try:
            self._backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"Cannot read {tokenizer_file(folder)}: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.named_tokens = named_tokens(folder)
        config = read_json(folder / "tokenizer_config.json", required=False)
        added = config.get("added_tokens_decoder") or {}
        self._backend.add_tokens([tokenizers.AddedToken(**added[key]) for key in sorted(added, key=int)])
        self._backend.add_special_tokens([t for t in self.named_tokens.values() if t not in self.added_tokens()])
        self.special_ids = frozenset(i for i, t in self._backend.get_added_tokens_decoder().items() if t.special)
        self.sanitizer = None  # unless the model wants those in a user's text kept as plain text
        if config.get("sanitize_control_tokens"):
            self.sanitizer = Sanitizer(self._backend, config.get("chat_control_tokens"))
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]  # puts a token in the middle of a text
        self._bytes: dict[int, bytes] = {}
        self._frames: dict[tuple[int, bool], SpecialTokenLayout] = {}

    @cached_property
    def longest_token(self) -> int:
        """Give an upper bound on the characters in one token."""
        return max(map(len, self._backend.get_vocab()))

    @property
    def adds_first_space(self) -> bool:
        """Say whether a text is tokenized as if a space came before it, as SentencePiece does."""
        return b"".join(map(self.token_bytes, self.encode("a", add_special_tokens=False))) == b" a"

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.each_id(text, add_special_tokens))

    def each_id(self, text: str, add_special_tokens: bool) -> Iterable[int]:
        """A long text is tokenized only as far as its ids are read."""
        if len(text) <= WINDOW_CHARACTERS:  # unlike the library's `encode`, its batch methods let go of the GIL
            ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            return ids
        before, after = self.frame(1, add_special_tokens).specials
        middle = itertools.chain.from_iterable(window.ids() for window in self._windows(text))
        return itertools.chain(before, middle, after)

    def encode_end(self, text: str, num_tokens: int, is_tail: bool) -> list[int]:
        """Give the ids of the text's head or tail, without special tokens.

        A long text is read from that end only until it is well past `num_tokens`, since the cut may spoil the tokens
        near it.
        """
        enough_tokens = 2 * num_tokens + 128
        num_characters = 16 * num_tokens + 1024
        while True:
            part = text[-num_characters:] if is_tail else text[:num_characters]
            ids = self.encode(part, add_special_tokens=False)
            if len(ids) > enough_tokens or num_characters >= len(text):
                return ids
            num_characters *= 4

    def frame(self, num_texts: int, add_special_tokens: bool) -> SpecialTokenLayout:
        """Give the special tokens that frame one text or a pair."""
        key = (num_texts, add_special_tokens)
        if key not in self._frames:
            sample = self._backend.encode("a", "a" if num_texts == 2 else None, add_special_tokens=add_special_tokens)
            self._frames[key] = SpecialTokenLayout(sample, num_texts)
        return self._frames[key]

    def each_span(self, text: str, add_special_tokens: bool) -> Iterator[tuple[int, int, int]]:
        """Give each token's id, and where in the text's characters it starts and ends."""
        before, after = self.frame(1, add_special_tokens).specials
        yield from ((id_, 0, 0) for id_ in before)
        for window in self._windows(text):
            yield from window.spans()
        yield from ((id_, 0, 0) for id_ in after)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def added_tokens(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._backend.get_added_tokens_decoder().items()}

    def spelling(self, id_: int) -> str:
        """Give the token as the vocabulary spells it."""
        return self._backend.id_to_token(id_) or ""

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        listed = list(ids)
        if len(listed) > SHORT_DECODE_TOKENS:  # the batch method lets go of the GIL
            return str(self._backend.decode_batch([listed], skip_special_tokens=skip_special_tokens)[0])
        return str(self._backend.decode(listed, skip_special_tokens=skip_special_tokens))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def token_bytes(self, id_: int) -> bytes:
        """Give what the token adds in the middle of a text: perhaps part of a character, and nothing if unknown."""
        if id_ not in self._bytes:
            text = self.decode([*self._anchor, id_])[len(self.decode(self._anchor)) :]
            self._bytes[id_] = self._raw_bytes(id_, text) if "\ufffd" in text else text.encode()
        return self._bytes[id_]

    def token_text(self, id_: int) -> str:
        return self.token_bytes(id_).decode(errors="replace")

    def _windows(self, text: str) -> Iterator[Window]:
        is_bpe = isinstance(self._backend.model, tokenizers.models.BPE)
        return windows(text, self._encode_window, may_cut_words=is_bpe)

    def _encode_window(self, text: str) -> tokenizers.Encoding:
        return self._backend.encode_batch([text], add_special_tokens=False)[0]

    def _raw_bytes(self, id_: int, text: str) -> bytes:
        """Recover the bytes of a token whose decoded `text` has a replacement character."""
        spelling = self.spelling(id_)
        if match := re.fullmatch("<0x([0-9A-F]{2})>", spelling):  # SentencePiece's byte fallback
            return bytes.fromhex(match[1])
        if all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()


def eos_token_ids(folder: Path) -> list[int]:
    """Give the end-of-sequence tokens of all the model's files. For some model, each file is the only right one."""
    ids: list[int | None] = []
    for name in ("config.json", "generation_config.json"):
        value = read_json(folder / name, required=False).get("eos_token_id")
        listed = value if isinstance(value, list) else [value]
        ids += [_whole_number(id_, folder / name) for id_ in listed]
    token = named_tokens(folder).get("eos_token")
    if token and tokenizer_file(folder).is_file():
        ids.append(Tokenizer(folder).token_id(token))
    return sorted({id_ for id_ in ids if id_ is not None})


def _whole_number(id_: object, file: Path) -> int | None:
    """Some programs write 2 as 2.0."""
    if id_ is None:
        return None
    if isinstance(id_, bool) or not isinstance(id_, int | float) or id_ % 1 != 0:
        raise StartupError(f"`eos_token_id` in {file} must be a whole number or a list of them, got {id_!r}")
    return int(id_)
