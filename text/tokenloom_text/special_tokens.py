"""Where a tokenizer puts its special tokens around one text or two."""

import tokenizers


class SpecialTokenLayout:
    """The special tokens around one text or a pair, such as `[CLS] a [SEP] b [SEP]`.

    They are read off a tokenized sample. Texts can then be tokenized and cut first, and get their special tokens
    afterwards, without a change to the tokenizer that threads share.
    """

    def __init__(self, sample: tokenizers.Encoding, num_texts: int) -> None:
        self.specials: list[list[int]] = [[] for _ in range(num_texts + 1)]  # before each text, and after the last
        # How many of the special tokens between a pair still have token type 0. None if no token has type 1.
        self._num_middle_of_first_type: int | None = None
        num_texts_begun = 0
        for id_, text_index, token_type in zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True):
            is_before_second_text = num_texts == 2 and num_texts_begun == 1
            if token_type and is_before_second_text and self._num_middle_of_first_type is None:
                self._num_middle_of_first_type = len(self.specials[1])
            if text_index is None:
                self.specials[num_texts_begun].append(id_)
            else:
                num_texts_begun = text_index + 1
        self.num_specials = sum(map(len, self.specials))

    def fill(self, texts: list[list[int]]) -> tuple[list[int], int]:
        """Give all the ids, and the index from which their token type is 1, or 0 if none has that type."""
        ids = [*self.specials[0]]
        for text, after in zip(texts, self.specials[1:], strict=True):
            ids += text + after
        if self._num_middle_of_first_type is None:
            return ids, 0
        first_text_end = len(self.specials[0]) + len(texts[0])
        return ids, first_text_end + self._num_middle_of_first_type
