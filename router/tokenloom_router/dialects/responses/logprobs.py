"""The logprobs of a response's text. Its reasoning, its calls and their markers have none."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import cast

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.logprobs import token_logprob
from tokenloom_router.http.long_json import long_list
from tokenloom_router.prompts.formats.parser import Section
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_text.tokenizer import Tokenizer


class TextLogprobs:
    """Finds the tokens of each piece of a choice's text. Text may be held back, so a piece can follow its tokens."""

    def __init__(self, choice: Choice, num_alternatives: int, tokenizer: Tokenizer) -> None:
        self._choice = choice
        self._num_alternatives = num_alternatives
        self._tokenizer = tokenizer
        self._num_read_events = 0
        self._waiting: list[Event] = []  # the events since the last piece
        self._tokens = defaultdict[Section, list[list[pb.Token]]](list)  # of each piece
        self._num_sent_pieces = Counter[Section]()

    def of_next_piece(self, section: Section) -> list[JsonObject]:
        """Call it once for each piece that is streamed."""
        self._catch_up()
        tokens = self._tokens[section][self._num_sent_pieces[section]]
        self._num_sent_pieces[section] += 1
        return list(self._entries(tokens))

    def of_section(self, section: Section) -> list[JsonObject]:
        """Returns a list that can only be written, and only once."""
        self._catch_up()
        return long_list(self._entries(itertools.chain.from_iterable(self._tokens[section])))

    def _entries(self, tokens: Iterable[pb.Token]) -> Iterable[JsonObject]:
        return (cast(JsonObject, token_logprob(token, self._num_alternatives, self._tokenizer)) for token in tokens)

    def _catch_up(self) -> None:
        for event in self._choice.events[self._num_read_events :]:
            if event.token is not None and event.finish not in ("eos", "stop_token"):
                self._waiting.append(event)
            for section, text in event.section_pieces:
                if text:
                    self._tokens[section].append(self._take_tokens(len(text), section))
        self._num_read_events = len(self._choice.events)

    def _take_tokens(self, num_characters: int, section: Section) -> list[pb.Token]:
        """The tokens that wait before a section's first piece may be those of a marker, so it takes only the last."""
        waiting = self._waiting
        self._waiting = []
        start = 0
        if section.index > 0 and not self._tokens[section]:
            start = len(waiting)
            while start > 0 and (num_characters > 0 or not waiting[start - 1].token_text):
                start -= 1
                num_characters -= len(waiting[start].token_text)
        return [event.token for event in waiting[start:] if event.token is not None]
