"""One sequence as its client sees it: the shard's outputs, turned into text and ended at stop strings."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tokenloom_proto.errors import GenerationFailed, InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.reply_parser import Parser, Piece, Section
from tokenloom_router.request import ValidRequest
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.stops import StoppedText
from tokenloom_text.tokenizer import Tokenizer

FinishReason = Literal["length", "eos", "stop_token", "stop_string", "abort"]

_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_EOS: "eos",
    pb.FINISH_REASON_STOP_TOKEN: "stop_token",
}


@dataclass(slots=True)
class Event:
    """A token. Only the last event of a choice may have none. A whole reply is its events, collected."""

    index: int  # of its choice; a reference would make a cycle, and await a collection that holds up every stream
    token: pb.Token | None
    position: int  # tokens of the choice so far, this one included
    piece: str  # the token's own text
    text: str  # what is now safe to send: the pieces, less what is or may become a stop string
    finish: FinishReason | None
    pieces: Sequence[Piece] = ()  # `text`, split up, if the request has a layout


class Choice:
    def __init__(self, index: int, valid: ValidRequest, sample: int, tokenizer: Tokenizer) -> None:
        self.index = index
        self.sample = sample  # which of its request's `n`
        self.request = valid.request
        self.id = valid.request.tag.id + (f"_{sample}" if valid.request.n > 1 else "")
        self.seed = (valid.seed + sample) % 2**64
        self.prompt_ids = valid.sequence.prompt_ids
        self.next_token: pb.Token | None = None  # if the request is for scores only
        self.hidden_states = bytearray()
        self.pooled = bytearray()
        self.cached_tokens = 0
        self.fingerprint = ""  # of the replicas that compute it, from its first output on
        self.events: list[Event] = []
        self.finish: FinishReason | None = None
        self.matched: str | int | None = None  # the stop string or token
        self.bulk = (valid.shared.fields, valid.sequence)  # of its sequence; other choices have the same objects
        self._valid = valid
        self._tokenizer = tokenizer
        self._scored_chunks: list[Sequence[pb.Token]] = []
        layout = self.request.layout
        self._parser = Parser(layout) if layout else None
        self.sections: list[Section] = self._parser.sections if self._parser else []
        self.reasoning_tokens = 0

    @property
    def prompt_tokens(self) -> Iterator[pb.Token]:
        """Those that were scored. They are complete before the first event."""
        return itertools.chain.from_iterable(self._scored_chunks)

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events)

    @property
    def num_tokens(self) -> int:
        return self.events[-1].position if self.events else 0

    @property
    def has_called(self) -> bool:
        """Whether it stopped after whole tool calls."""
        return self.finish not in (None, "length", "abort") and any(last.is_whole_call for last in self.sections[-1:])

    @property
    def is_cut(self) -> bool:
        """Whether its last section was ended early."""
        is_in_call = any(last.kind == "call" and not last.is_whole_call for last in self.sections[-1:])
        return self.finish in ("length", "abort") or (self.finish is not None and is_in_call)

    @property
    def tokens(self) -> list[pb.Token]:
        return [event.token for event in self.events if event.token is not None]

    def sequence(self) -> pb.Sequence:
        """Without its `bulk`."""
        own = self._valid.sequence
        sequence = pb.Sequence(priority=own.priority, adapter=own.adapter)
        if not self.request.pooling:
            sequence.sampling.seed = self.seed
        if (route := self.request.route).room:
            sequence.transfer.CopyFrom(pb.Transfer(room=f"{self.sample} {route.room}", source=route.source))
        return sequence

    def add(self, output: pb.Output) -> list[Event]:
        """The new events. Tokens that ran ahead of a stop string are dropped."""
        reason = _REASONS.get(code := output.finish.reason)
        if code == pb.FINISH_REASON_INVALID:
            raise InvalidRequest.from_message(output.finish.message).renamed(self.request.names)
        if code and not reason:
            raise GenerationFailed(output.finish.message or "The shard ended the sequence")
        self.cached_tokens = output.cached_tokens
        if not self.events and output.prompt_tokens:  # a list that is not there is slow to look at
            self._scored_chunks.append(output.prompt_tokens)
        self.hidden_states += output.hidden_states
        self.pooled += output.pooled
        first, tokens = len(self.events), output.tokens[:]
        if self.request.scores_only and tokens:
            self.next_token = tokens.pop()
        for i, token in enumerate(tokens):
            if not self.finish:
                self._add_event(token, reason if i == len(tokens) - 1 else None)
        if reason and not self.finish:
            self._add_event(None, reason)
        return self.events[first:]

    def abort(self) -> Event:
        self._add_event(None, "abort")
        return self.events[-1]

    def close(self) -> None:
        """A parser is in a cycle with its generator."""
        if self._parser:
            self._parser.close()

    @cached_property
    def _text(self) -> StoppedText:
        """It is made at the first token, so that a call of thousands of choices starts quickly."""
        request = self.request
        markers = request.layout.markers() if request.layout else []
        context = None if self._valid.is_new_text else self.prompt_ids
        detokenizer = Detokenizer(self._tokenizer, context, request.skip_special_tokens, markers)
        return StoppedText(detokenizer, request.stop, request.keep_stop, self._valid.shared.stop_patterns)

    def _add_event(self, token: pb.Token | None, reason: FinishReason | None) -> None:
        position = self.num_tokens + (token is not None)
        id_ = None if token is None else token.id
        is_stop_token = reason in ("eos", "stop_token")
        piece, text = self._text.add(id_, is_stop_token, reason is not None, position > self.request.stops_before)
        if self._text.matched:
            reason, self.matched = "stop_string", self._text.matched
        elif is_stop_token:
            self.matched = id_
        self.finish = reason
        self.events.append(Event(self.index, token, position, piece, text, reason))
        if self._parser:
            if self._parser.is_reasoning:
                self.reasoning_tokens = position
            self.events[-1].pieces = self._parser.add(text, reason is not None)
