"""The router's tokenizer, which tells the workers how long each of its calls may take."""

from collections.abc import Iterable

import tokenizers

from tokenloom_router.workers import give_way
from tokenloom_text.tokenizer import Tokenizer

SECONDS_PER_CHARACTER = 5e-7
SECONDS_PER_DECODED_TOKEN = 5e-7


class PacedTokenizer(Tokenizer):
    """Within `off_loop`, a long text waits its turn among the long jobs, and a cancelled job tokenizes no more."""

    def each_id(self, text: str, add_special_tokens: bool) -> Iterable[int]:
        give_way(len(text) * SECONDS_PER_CHARACTER)
        return super().each_id(text, add_special_tokens)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        listed = list(ids)
        give_way(len(listed) * SECONDS_PER_DECODED_TOKEN)
        return super().decode(listed, skip_special_tokens)

    def _encode_window(self, text: str) -> tokenizers.Encoding:
        give_way(len(text) * SECONDS_PER_CHARACTER)
        return super()._encode_window(text)
