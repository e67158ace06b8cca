"""A choice as SGLang reports it. Each event of a stream repeats all that came before."""

import time
from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.choice import Choice
from tokenloom_router.dialects.sglang.native import Item
from tokenloom_router.model import Model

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
    def __init__(self, item: Item, choice: Choice, model: Model, received_at: float) -> None:
        self.item = item
        self.num_rendered = 0  # events
        self._choice, self._model, self._received_at = choice, model, received_at
        self._weight_version = model.fleet.weight_version
        self._hidden_size = model.fleet.info.hidden_size
        self._text, self._ids, self._lists = "", list[int](), Lists()

    def reply(self) -> Reply:
        choice = self._choice
        if not self.num_rendered:
            self._start_lists()
        for event in choice.events[self.num_rendered :]:
            self._text += event.text
            if event.token is not None:
                self._ids.append(event.token.id)
                self._add_output(event.token)
        self.num_rendered = len(choice.events)
        fields = {
            "id": choice.id,
            "finish_reason": self._finish(),
            "matched_stop": choice.matched,
            "prompt_tokens": len(choice.prompt_ids),
            "completion_tokens": len(self._ids),
            "cached_tokens": choice.cached_tokens,
            "weight_version": self._weight_version,
            **self._lists,
        }
        meta = cast(MetaInfo, fields)
        if choice.finish:
            meta["e2e_latency"] = time.monotonic() - self._received_at
        if choice.finish and choice.hidden_states:
            values, size, count = memoryview(choice.hidden_states).cast("f"), self._hidden_size, len(choice.prompt_ids)
            rows: list[list[float | None]] = [list(values[i : i + size]) for i in range(0, len(values), size)]
            meta["hidden_states"] = [rows[:count], *rows[count:][: max(0, len(self._ids) - 1)]]
        return Reply(text=self._text, output_ids=self._ids, meta_info=meta)

    def _start_lists(self) -> None:
        item, choice, lists = self.item, self._choice, self._lists
        has_prompt = item.start >= 0 and not choice.request.route.source  # or else the prefill server gives it
        first = choice.prompt_ids[item.start : item.start + 1] if has_prompt else []  # it is never scored
        if item.has_logprobs:
            scored = [self._triple(token.logprob, token.id) for token in choice.prompt_tokens]
            lists["input_token_logprobs"] = [self._triple(None, id_) for id_ in first] + scored
            lists["output_token_logprobs"] = []
        if item.top:
            lists["input_top_logprobs"] = [*[None] * len(first), *map(self._top, choice.prompt_tokens)]
            lists["output_top_logprobs"] = []
        if item.listed:
            lists["input_token_ids_logprobs"] = [*[None] * len(first), *map(self._listed, choice.prompt_tokens)]
            lists["output_token_ids_logprobs"] = [] if choice.next_token is None else [self._listed(choice.next_token)]
        if item.body.return_entropy:
            lists["output_token_entropy"] = []

    def _add_output(self, token: pb.Token) -> None:
        item, lists = self.item, self._lists
        if item.has_logprobs:
            lists["output_token_logprobs"].append(self._triple(token.logprob, token.id))
        if item.top:
            lists["output_top_logprobs"].append(self._top(token))
        if item.listed:
            lists["output_token_ids_logprobs"].append(self._listed(token))
        if item.body.return_entropy:
            lists["output_token_entropy"].append(token.entropy)

    def _top(self, token: pb.Token) -> list[Triple]:
        return list(map(self._triple, token.top_logprobs, token.top_ids))

    def _listed(self, token: pb.Token) -> list[Triple]:
        return list(map(self._triple, token.token_logprobs, self.item.listed))

    def _triple(self, logprob: float | None, id_: int) -> Triple:
        return logprob, id_, self._model.tokenizer.token_text(id_) if self.item.body.return_text_in_logprobs else None

    def _finish(self) -> Finish | None:
        reason = self._choice.finish
        if reason == "abort":
            message = "Aborted" if self._ids else "Abort before prefill"
            return Finish(type="abort", message=message, status_code=None, err_type=None)
        if reason == "length":
            return Finish(type="length", length=len(self._ids))
        return Finish(type="stop", matched=self._choice.matched) if reason else None
