"""A model's tokenizer. It is never changed after loading, so threads can share it."""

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


class Tokenizer:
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
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]
        self._bytes: dict[int, bytes] = {}
        self._frames: dict[tuple[int, bool], SpecialTokenLayout] = {}

    @cached_property
    def longest_token(self) -> int:
        """In characters, at most."""
        return max(map(len, self._backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.each_id(text, add_special_tokens))

    def each_id(self, text: str, add_special_tokens: bool) -> Iterable[int]:
        """A long text is tokenized only as far as its ids are read."""
        if len(text) <= WINDOW_CHARACTERS:  # unlike the library's `encode`, its batch methods let go of the GIL
            ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            return ids
        before, after = self.frame(1, add_special_tokens).specials
        return itertools.chain(before, itertools.chain.from_iterable(map(Window.ids, self._windows(text))), after)

    def encode_end(self, text: str, num_tokens: int, is_tail: bool) -> list[int]:
        """Without special tokens. A long text is read from one end only until it is well past `num_tokens`."""
        length = 16 * num_tokens + 1024
        while len(ids := self.encode(text[-length:] if is_tail else text[:length], False)) <= 2 * num_tokens + 128:
            if length >= len(text):
                break
            length *= 4
        return ids

    def frame(self, num_texts: int, add_special_tokens: bool) -> SpecialTokenLayout:
        if (key := (num_texts, add_special_tokens)) not in self._frames:
            sample = self._backend.encode("a", "a" if num_texts == 2 else None, add_special_tokens=add_special_tokens)
            self._frames[key] = SpecialTokenLayout(sample, num_texts)
        return self._frames[key]

    def each_span(self, text: str, add_special_tokens: bool) -> Iterator[tuple[int, int, int]]:
        """Each token's id, and where in the text's characters it starts and ends."""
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
        """As the vocabulary has it."""
        return self._backend.id_to_token(id_) or ""

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        listed = list(ids)
        if len(listed) > 1000:  # the batch method lets go of the GIL, which is not worth it for a few tokens
            return str(self._backend.decode_batch([listed], skip_special_tokens=skip_special_tokens)[0])
        return str(self._backend.decode(listed, skip_special_tokens=skip_special_tokens))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def token_bytes(self, id_: int) -> bytes:
        """What the token adds in the middle of a text: perhaps part of a character, and nothing if it is unknown."""
        if id_ not in self._bytes:
            text = self.decode([*self._anchor, id_])[len(self.decode(self._anchor)) :]
            self._bytes[id_] = self._raw_bytes(id_, text) if "\ufffd" in text else text.encode()
        return self._bytes[id_]

    def token_text(self, id_: int) -> str:
        return self.token_bytes(id_).decode(errors="replace")

    def _windows(self, text: str) -> Iterator[Window]:
        return windows(text, self._encode_window, isinstance(self._backend.model, tokenizers.models.BPE))

    def _encode_window(self, text: str) -> tokenizers.Encoding:
        return self._backend.encode_batch([text], add_special_tokens=False)[0]

    def _raw_bytes(self, id_: int, text: str) -> bytes:
        spelling = self.spelling(id_)
        if match := re.fullmatch("<0x([0-9A-F]{2})>", spelling):  # SentencePiece's byte fallback
            return bytes.fromhex(match[1])
        return bytes(map(_BYTE_OF.__getitem__, spelling)) if _BYTE_OF.keys() >= set(spelling) else text.encode()


def eos_token_ids(folder: Path) -> list[int]:
    """All that any of the model's files names: each of them is, for some model, the only one that is right."""
    ids: list[int | None] = []
    for name in ("config.json", "generation_config.json"):
        value = read_json(folder / name, required=False).get("eos_token_id")
        ids += [_whole_number(id_, folder / name) for id_ in (value if isinstance(value, list) else [value])]
    if (token := named_tokens(folder).get("eos_token")) and tokenizer_file(folder).is_file():
        ids.append(Tokenizer(folder).token_id(token))
    return sorted({id_ for id_ in ids if id_ is not None})


def _whole_number(id_: object, file: Path) -> int | None:
    """Some programs write 2 as 2.0."""
    if id_ is None:
        return None
    if isinstance(id_, bool) or not isinstance(id_, int | float) or id_ % 1 != 0:
        raise StartupError(f"`eos_token_id` in {file} must be a whole number or a list of them, got {id_!r}")
    return int(id_)
