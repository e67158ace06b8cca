"""Where a tokenizer puts its special tokens around one text or two."""

import tokenizers


class SpecialTokenLayout:
    """Read off a sample, so that texts can be cut before they are framed without changing the shared tokenizer."""

    def __init__(self, sample: tokenizers.Encoding, num_texts: int) -> None:
        self.specials: list[list[int]] = [[] for _ in range(num_texts + 1)]  # before each text, and after the last
        self._second_type_from: int | None = None  # within the middle ones
        gap = 0
        for id_, text, type_ in zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True):
            if type_ and gap == 1 and num_texts == 2 and self._second_type_from is None:
                self._second_type_from = len(self.specials[1])
            if text is None:
                self.specials[gap].append(id_)
            else:
                gap = text + 1
        self.num_specials = sum(map(len, self.specials))

    def fill(self, texts: list[list[int]]) -> tuple[list[int], int]:
        """All the ids, and the index from which their token type is 1, or 0 if none is."""
        ids = [*self.specials[0]]
        for text, after in zip(texts, self.specials[1:], strict=True):
            ids += text + after
        before = len(self.specials[0]) + len(texts[0])
        return ids, 0 if self._second_type_from is None else before + self._second_type_from
