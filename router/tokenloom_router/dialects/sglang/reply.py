"""A choice as SGLang reports it. Each event of a stream repeats all that came before."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NotRequired, TypeVar, cast

from typing_extensions import TypedDict

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.sglang.body import Item
from tokenloom_router.http.long_json import growing_list, long_list
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_text.tokenizer import Tokenizer

T = TypeVar("T")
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


class Renderer:
    def __init__(self, item: Item, choice: Choice, model: ServedModel, received_at: float) -> None:
        self.item = item
        self.num_rendered = 0  # events
        self._choice, self._model, self._received_at = choice, model, received_at
        self._hidden_size = model.require_info().hidden_size
        self._text = ""
        self._tokens: list[pb.Token] = []  # those generated
        self._lists = Lists()
        self._ids = _per_token(item, self._tokens, lambda token: token.id)

    def reply(self) -> Reply:
        """It must be written before the next one is asked for."""
        choice = self._choice
        new = choice.events[self.num_rendered :]
        self.num_rendered += len(new)
        self._text += "".join(event.text for event in new)
        self._tokens += [event.token for event in new if event.token is not None]
        lists = self._lists or _make_lists(self.item, choice, self._tokens, self._model.tokenizer)
        if self.item.body.stream:
            self._lists = lists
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
        meta = cast(MetaInfo, fields)
        if choice.finish:
            meta["e2e_latency"] = time.monotonic() - self._received_at
        if choice.finish and choice.hidden_states:
            meta["hidden_states"] = long_list(self._hidden_states())
        return Reply(text=self._text, output_ids=self._ids, meta_info=meta)

    def _hidden_states(self) -> Iterator[Any]:
        """The prompt's rows as one item, and then a row for each generated token but the last."""
        values = memoryview(self._choice.hidden_states).cast("f")
        size = self._hidden_size
        num_prompt = len(self._choice.prompt_ids)
        rows = [values[start : start + size] for start in range(0, len(values), size)]
        yield long_list(row.tolist() for row in rows[:num_prompt])
        for row in rows[num_prompt:][: max(0, len(self._tokens) - 1)]:
            yield row.tolist()

    def _finish(self) -> Finish | None:
        reason = self._choice.finish
        if reason == "abort":
            message = "Aborted" if self._tokens else "Abort before prefill"
            return Finish(type="abort", message=message, status_code=None, err_type=None)
        if reason == "length":
            return Finish(type="length", length=len(self._tokens))
        return Finish(type="stop", matched=self._choice.matched) if reason else None


def _per_token(item: Item, tokens: Sequence[pb.Token], render: Callable[[pb.Token], T]) -> list[T]:
    """A stream keeps what it has written, since each of its events repeats it."""
    return growing_list(tokens, render) if item.body.stream else long_list(render(token) for token in tokens)


def _make_lists(item: Item, choice: Choice, generated: list[pb.Token], tokenizer: Tokenizer) -> Lists:
    def triple(logprob: float | None, id_: int) -> Triple:
        return logprob, id_, tokenizer.token_text(id_) if item.body.return_text_in_logprobs else None

    def own(token: pb.Token) -> Triple:
        return triple(None if token is first else token.logprob, token.id)

    def top(token: pb.Token) -> Any:
        return None if token is first else list(map(triple, token.top_logprobs, token.top_ids))

    def listed(token: pb.Token) -> Any:
        return None if token is first else list(map(triple, token.token_logprobs, item.listed))

    has_prompt = 0 <= item.start < len(choice.prompt_ids) and not choice.request.hint.source  # or the prefill server's
    first = pb.Token(id=choice.prompt_ids[item.start]) if has_prompt else None  # it is never scored
    prompt = [] if first is None else [first]
    prompt += choice.prompt_tokens
    lists = Lists()
    if item.has_logprobs:
        lists["input_token_logprobs"] = _per_token(item, prompt, own)
        lists["output_token_logprobs"] = _per_token(item, generated, own)
    if item.top:
        lists["input_top_logprobs"] = _per_token(item, prompt, top)
        lists["output_top_logprobs"] = _per_token(item, generated, top)
    if item.listed:
        scored = generated if choice.next_token is None else [choice.next_token]
        lists["input_token_ids_logprobs"] = _per_token(item, prompt, listed)
        lists["output_token_ids_logprobs"] = _per_token(item, scored, listed)
    if item.body.return_entropy:
        lists["output_token_entropy"] = _per_token(item, generated, lambda token: token.entropy)
    return lists
