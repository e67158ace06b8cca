"""A choice as SGLang reports it. Each event of a stream repeats all that came before."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.fields import T
from tokenloom_router.dialects.sglang.request import BatchItem
from tokenloom_router.http.long_json import growing_list, long_list
from tokenloom_router.serving.choice import Choice, Event
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.serving.submission import Submission
from tokenloom_text.tokenizer import Tokenizer

Triple = tuple[float | None, int, str | None]  # logprob, token id, text


class Finish(TypedDict):
    type: Literal["length", "stop", "abort"]
    length: NotRequired[int]
    matched: NotRequired[int | str | None]
    message: NotRequired[str]
    status_code: NotRequired[None]
    err_type: NotRequired[None]


class Lists(TypedDict, total=False):
    input_token_logprobs: list[Triple]
    output_token_logprobs: list[Triple]
    input_top_logprobs: list[list[Triple] | None]
    output_top_logprobs: list[list[Triple]]
    input_token_ids_logprobs: list[list[Triple] | None]
    output_token_ids_logprobs: list[list[Triple]]
    output_token_entropy: list[float]
    hidden_states: list[list[list[float | None]] | list[float | None]]


class MetaInfo(Lists):
    id: str
    finish_reason: Finish | None
    matched_stop: int | str | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_version: str
    e2e_latency: NotRequired[float]


class Reply(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]


class NativeRenderer:
    """Renders all the choices of one body."""

    def __init__(self, items: list[BatchItem], is_array: bool, submission: Submission, model: ServedModel) -> None:
        self._is_array = is_array
        self._submission = submission
        item_of_choice = [item for item in items for _ in range(item.params.n)]
        self._reports = [
            _ChoiceReport(item, choice, model, submission.received_at)
            for item, choice in zip(item_of_choice, submission.choices, strict=True)
        ]

    def whole(self) -> Reply | list[Reply]:
        if self._is_array:
            return long_list(report.render() for report in self._reports)
        return self._reports[0].render()

    async def stream(self) -> AsyncIterator[Iterator[Reply]]:
        async for events in self._submission:
            yield self._due_replies(events)

    def _due_replies(self, events: list[Event]) -> Iterator[Reply]:
        """Yields at most one reply for each choice, however many events it has."""
        for index in dict.fromkeys(event.index for event in events):
            report = self._reports[index]
            if report.is_due:
                reply = report.render()
                if self._is_array:
                    reply["index"] = index
                yield reply


class _ChoiceReport:
    """Gathers the text and tokens of one choice, and renders them as they stand."""

    def __init__(self, item: BatchItem, choice: Choice, model: ServedModel, received_at: float) -> None:
        self._item = item
        self._choice = choice
        self._model = model
        self._received_at = received_at
        self._hidden_size = model.require_info().hidden_size
        self._num_events = 0  # that are gathered
        self._text = ""
        self._tokens: list[pb.Token] = []  # those generated
        self._ids = _per_token(item, self._tokens, lambda token: token.id)
        self._stream_lists = Lists()  # they grow with `_tokens`

    @property
    def is_due(self) -> bool:
        """Whether a stream should report it now."""
        num_new = len(self._choice.events) - self._num_events
        return bool(self._choice.finish) or num_new >= self._item.params.stream_interval

    def render(self) -> Reply:
        """The result must be written out before this is called again."""
        choice = self._choice
        new_events = choice.events[self._num_events :]
        self._num_events += len(new_events)
        self._text += "".join(event.text for event in new_events)
        self._tokens += [event.token for event in new_events if event.token is not None]
        lists = self._stream_lists or _logprob_lists(self._item, choice, self._tokens, self._model.tokenizer)
        if self._item.body.stream:
            self._stream_lists = lists
        fields = {
            "id": choice.id,
            "finish_reason": self._finish(),
            "matched_stop": choice.matched,
            "prompt_tokens": len(choice.prompt_ids),
            "completion_tokens": len(self._tokens),
            "cached_tokens": choice.cached_tokens,
            "weight_version": self._model.weight_version(choice.fingerprint),
            **lists,
        }
        meta_info = cast(MetaInfo, fields)
        if choice.finish:
            meta_info["e2e_latency"] = time.monotonic() - self._received_at
            if choice.hidden_states:
                meta_info["hidden_states"] = long_list(self._hidden_states())
        return Reply(text=self._text, output_ids=self._ids, meta_info=meta_info)

    def _hidden_states(self) -> Iterator[Any]:
        """Yields the prompt's rows as one item, and then a row for each generated token but the last."""
        values = memoryview(self._choice.hidden_states).cast("f")
        size = self._hidden_size
        rows = [values[start : start + size] for start in range(0, len(values), size)]
        num_prompt = len(self._choice.prompt_ids)
        num_generated = max(0, len(self._tokens) - 1)
        yield long_list(row.tolist() for row in rows[:num_prompt])
        for row in rows[num_prompt : num_prompt + num_generated]:
            yield row.tolist()

    def _finish(self) -> Finish | None:
        reason = self._choice.finish
        if reason is None:
            return None
        if reason == "abort":
            message = "Aborted" if self._tokens else "Abort before prefill"
            return Finish(type="abort", message=message, status_code=None, err_type=None)
        if reason == "length":
            return Finish(type="length", length=len(self._tokens))
        return Finish(type="stop", matched=self._choice.matched)


def _per_token(item: BatchItem, tokens: Sequence[pb.Token], render: Callable[[pb.Token], T]) -> list[T]:
    """Returns a list that follows `tokens`. A stream keeps what it has written, since each of its events repeats it."""
    if item.body.stream:
        return growing_list(tokens, render)
    return long_list(render(token) for token in tokens)


def _logprob_lists(item: BatchItem, choice: Choice, generated: list[pb.Token], tokenizer: Tokenizer) -> Lists:
    """Returns those lists of `meta_info` that the request asks for."""
    unscored = _first_listed_prompt_token(item, choice)
    prompt = [] if unscored is None else [unscored]
    prompt += choice.prompt_tokens

    def triple(logprob: float | None, id_: int) -> Triple:
        text = tokenizer.token_text(id_) if item.body.return_text_in_logprobs else None
        return logprob, id_, text

    def own(token: pb.Token) -> Triple:
        return triple(None if token is unscored else token.logprob, token.id)

    def alternatives(token: pb.Token) -> Any:
        return None if token is unscored else list(map(triple, token.top_logprobs, token.top_ids))

    def scored_ids(token: pb.Token) -> Any:
        return None if token is unscored else list(map(triple, token.token_logprobs, item.scored_ids))

    lists = Lists()
    if item.has_logprobs:
        lists["input_token_logprobs"] = _per_token(item, prompt, own)
        lists["output_token_logprobs"] = _per_token(item, generated, own)
    if item.num_alternatives:
        lists["input_top_logprobs"] = _per_token(item, prompt, alternatives)
        lists["output_top_logprobs"] = _per_token(item, generated, alternatives)
    if item.scored_ids:
        outputs = generated if choice.next_token is None else [choice.next_token]
        lists["input_token_ids_logprobs"] = _per_token(item, prompt, scored_ids)
        lists["output_token_ids_logprobs"] = _per_token(item, outputs, scored_ids)
    if item.body.return_entropy:
        lists["output_token_entropy"] = _per_token(item, generated, lambda token: token.entropy)
    return lists


def _first_listed_prompt_token(item: BatchItem, choice: Choice) -> pb.Token | None:
    """SGLang lists the token at `logprob_start_len`, but scores only those after it."""
    is_decode_server = bool(choice.request.hint.source)  # then the prefill server reports on the prompt
    if is_decode_server or not 0 <= item.logprob_start < len(choice.prompt_ids):
        return None
    return pb.Token(id=choice.prompt_ids[item.logprob_start])
