"""A GGUF file's tokens: their spellings, their kinds, and the roles that some of them have."""

import re
from typing import Any

from gguf import TokenType

from tokenloom_text.gguf.header import GgufError, Header, check_count

KEY = "tokenizer.ggml."
MAX_TOKENS = 2**20  # Gemma has a quarter of that
MAX_TOKEN_CHARACTERS = 4096  # some vocabularies have a run of 512 spaces
MAX_CHARACTERS = 2**24  # in all tokens, and again in all merges; Gemma's merges have 3 million

# A file names one end-of-sequence token, where a chat model has several. The others are known by their spelling.
_TURN_ENDS = """
    <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> <|return|> <|call|> <|calls|>
    <|flush|> <end_of_turn> <end_of_utterance> <eos> <turn|> <|tool_response> <EOT> [EOT] [EOS] [e~[
    <｜end▁of▁sentence｜>
"""
# These end a reply only as control tokens: some vocabularies have </s> as a tag of HTML.
_CONTROL_ENDS = "</s> <|fim_pad|> <fim_pad> <fim-pad> <|fim_repo|> <|repo_name|> <reponame> <|file_sep|>"
_GLM_ENDS = "<|user|> <|observation|>"
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# The names in tokenizer_config.json, by role. The format spells "seperator" so.
_TOKEN_NAMES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "seperator": "sep_token",
    "padding": "pad_token",
    "mask": "mask_token",
    "fim_pre": "fim_prefix_token",
    "fim_suf": "fim_suffix_token",
    "fim_mid": "fim_middle_token",
}
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102, "mask": 103},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
}
_MARKUP = re.compile(r"[<\[].+[>\]]")


class Vocabulary:
    """The tokens in the order of their ids, without the unused ones that only fill up the embedding at its end."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self.model = header.value(KEY + "model", str)
        self.tokens: list[str] = list(header.array(KEY + "tokens", str))
        if not self.model or not self.tokens:
            raise GgufError("it has no tokenizer")
        check_count(len(self.tokens), MAX_TOKENS, "tokens")
        check_count(max(map(len, self.tokens)), MAX_TOKEN_CHARACTERS, "characters in a token")
        check_count(sum(map(len, self.tokens)), MAX_CHARACTERS, "characters in its tokens")
        self.types: list[int] = self._for_each_token("token_type", int) or [TokenType.NORMAL] * len(self.tokens)
        self.scores: list[float] = self._for_each_token("scores", float, int) or [0.0] * len(self.tokens)
        self._drop_filling()
        self.ids = self._number_tokens()
        self.end_ids = self._find_ends()
        self._mark_control_tokens()

    def role_id(self, role: str) -> int | None:
        """Give the id of the token that is `bos`, `eos` or the like. One outside the vocabulary stands for none."""
        id_ = self._header.value(f"{KEY}{role}_token_id", int)
        if id_ is None:
            id_ = _DEFAULT_IDS.get(self.model or "", {}).get(role)
        return int(id_) if id_ is not None and 0 <= id_ < len(self.tokens) else None

    def is_added(self, id_: int) -> bool:
        """Tell whether the token is looked for in a text before that is cut into words."""
        return self.is_special(id_) or self.types[id_] == TokenType.USER_DEFINED

    def is_special(self, id_: int) -> bool:
        return self.types[id_] in (TokenType.CONTROL, TokenType.UNKNOWN)

    def named_tokens(self) -> dict[str, str]:
        """Give `bos_token` and the like. Some files pad with a token such as "!", which must stay ordinary text."""
        ids = {name: self.role_id(role) for role, name in _TOKEN_NAMES.items()}
        return {name: self.tokens[id_] for name, id_ in ids.items() if id_ is not None and self.is_added(id_)}

    def _for_each_token(self, name: str, *kinds: type) -> list[Any]:
        items = self._header.array(KEY + name, *kinds)
        if items and len(items) < len(self.tokens):
            raise GgufError(f"`{KEY}{name}` has {len(items):,} items for {len(self.tokens):,} tokens")
        return items[: len(self.tokens)]

    def _drop_filling(self) -> None:
        size = len(self.tokens)
        while size > 1 and self.types[size - 1] == TokenType.UNUSED:
            size -= 1
        for items in (self.tokens, self.types, self.scores):
            del items[size:]

    def _number_tokens(self) -> dict[str, int]:
        """Give each spelling's id. A token that is empty or repeats an earlier one gets a spelling of its own."""
        ids: dict[str, int] = {}
        for id_, token in enumerate(self.tokens):
            if not token or token in ids:
                token = self.tokens[id_] = f"[unused {id_}]"
                self.types[id_] = TokenType.UNUSED
            ids[token] = id_
        return ids

    def _spelled(self, spellings: str) -> set[int]:
        return {self.ids[token] for token in spellings.split() if token in self.ids}

    def _find_ends(self) -> list[int]:
        ends = self._spelled(_TURN_ENDS) | set(filter(self.is_special, self._spelled(_CONTROL_ENDS)))
        ends |= {id_ for id_ in map(self.role_id, _END_ROLES) if id_ is not None}
        if self._header.value(KEY + "pre", str) in ("glm4", "chatglm-bpe"):
            ends |= self._spelled(_GLM_ENDS)
        if self._spelled("<|return|> <|flush|>"):  # in Harmony, <|end|> ends only one message of a reply
            ends -= self._spelled("<|end|>")
        return sorted(ends)

    def _mark_control_tokens(self) -> None:
        """Some converters leave the tokens that begin and end a turn as ordinary ones, which no text could give."""
        for id_ in (*self.end_ids, self.role_id("bos")):
            if id_ is not None and _MARKUP.fullmatch(self.tokens[id_]):
                self.types[id_] = TokenType.CONTROL
