"""The body of SGLang's `/generate`, and the requests that it makes."""

import functools
import json
import math
import secrets
from array import array
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rules import MAX_PARAMS_BYTES, MAX_SCORED_TOKENS, check_num_tokens
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import (
    Body,
    Count,
    Labels,
    Many,
    Name,
    Positive,
    Priority,
    SamplingBody,
    Seed,
    Strings,
    TokenId,
    share_of,
)
from tokenloom_router.dialects.common.guidance import PROCESSOR_NAMES, Schema, grammar_of, only_one, processor_of
from tokenloom_router.dialects.common.replica_hints import RoutingBody
from tokenloom_router.dialects.openai.messages import Linked
from tokenloom_router.request import Media, Request, Tag
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.settings import MAX_ITEMS
from tokenloom_router.workers import giving_way

PROMPT_FIELDS = ("text", "input_ids", "input_embeds")
DEFAULT_NEW_TOKENS = 128
NAMES = {
    "top_logprobs": "top_logprobs_num",
    "logprobs.token_ids": "token_ids_logprob",
    "logprobs.prompt_from": "logprob_start_len",
    "cache_salt": "extra_key",
}

T = TypeVar("T")
Start = Annotated[int, Field(ge=-1, lt=2**31)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _checked_processor(name: str | None, params: dict[str, Any] | None) -> pb.Processor | None:
    """Its size is checked at once, since a batch may name many, each with a copy of the parameters."""
    processor = processor_of(name, params)
    if processor and processor.ByteSize() > MAX_PARAMS_BYTES:
        raise InvalidRequest(f"may have {MAX_PARAMS_BYTES} bytes", "custom_params")
    return processor


def _check_items(data: object) -> object:
    if sum(len(_listed(entry)) for entry in _listed(data)) > MAX_ITEMS:  # before an object is made of each
        raise ValueError(f"it may have {MAX_ITEMS} items")
    return data


MediaData = Annotated[Linked | Many[Linked | Many[Linked] | None], BeforeValidator(_check_items)]


class SamplingParams(SamplingBody):
    model_config = ConfigDict(extra="forbid")
    meaningful_nulls: ClassVar[set[str]] = {"max_new_tokens"}

    max_new_tokens: Count | None = DEFAULT_NEW_TOKENS
    min_new_tokens: Count = 0
    n: Positive = 1
    stop_token_ids: Many[TokenId] = []
    stop_regex: Strings = []
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    sampling_seed: Seed | None = None
    stream_interval: Positive = 1
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: Schema | None = None
    custom_params: dict[str, Any] | None = None

    # The prompts of a batch that have these parameters share the following, which is then validated only once.

    @cached_property
    def wanted_sampling(self) -> pb.Sampling:
        return self.sampling(temperature=1)

    @cached_property
    def wanted_stopping(self) -> pb.Stopping:
        return pb.Stopping(
            max_new_tokens=self.max_new_tokens if "max_new_tokens" in self.model_fields_set else None,
            min_new_tokens=self.min_new_tokens,
            stop_token_ids=[] if self.ignore_eos else self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )

    @cached_property
    def processor_named(self) -> Callable[[str | None], pb.Processor | None]:
        return functools.cache(functools.partial(_checked_processor, params=self.custom_params))

    @cached_property
    def wanted_grammar(self) -> tuple[str, pb.Grammar | None]:
        given = {kind: getattr(self, kind) for kind in ("json_schema", "regex", "ebnf", "structural_tag")}
        given["json_schema"] = {} if self.json_schema == "$$ANY$$" else self.json_schema
        return only_one({kind: grammar_of(kind, value) for kind, value in given.items() if value != ""})


class SessionParams(Body):
    id: Name
    rid: Name | None = None
    offset: int = 0
    replace: bool = False
    drop_previous_output: bool = False


class NativeBody(RoutingBody):
    """Where a field may be a list, a batch may give one value for each of its prompts."""

    text: str | Many[str] | None = None
    input_ids: Many[TokenId] | Many[Many[TokenId]] | None = None
    input_embeds: Many[Many[float]] | Many[Many[Many[float]]] | None = None
    image_data: MediaData = []
    video_data: MediaData = []
    audio_data: MediaData = []
    modalities: Many[Literal["text", "image", "multi-images", "video", "audio"] | None] = []
    sampling_params: SamplingParams | Many[SamplingParams] = Field(default_factory=SamplingParams)
    return_logprob: bool | Many[bool] = False
    logprob_start_len: Start | Many[Start] = -1
    top_logprobs_num: Count | Many[Count] = 0
    token_ids_logprob: Many[TokenId] | Many[Many[TokenId] | None] = []
    return_text_in_logprobs: bool = False
    return_hidden_states: bool | Many[bool] = False
    return_entropy: bool = False
    custom_logit_processor: str | Many[str | None] | None = None
    lora_path: Name | Many[Name | None] = ""
    lora_id: Name | Many[Name | None] = ""
    stream: bool = False
    background: bool = False
    session_params: SessionParams | None = None
    rid: Name | Many[Name] | None = None
    priority: Priority = 0
    extra_key: Name | Many[Name] = ""
    cache_salt: Name | Many[Name] = ""
    conversation_id: Name | None = None
    no_logs: bool = False
    log_metrics: bool = True
    custom_labels: Labels = {}


class Item:
    """One prompt of a body, with its share of the fields."""

    def __init__(self, body: NativeBody, field: str, prompt: Any, index: int, count: int | None) -> None:
        """`count` is the size of the batch, if it is one."""

        def pick(name: str, value: T | list[T]) -> T:
            return share_of(name, value, index, count)

        self.body, self._field, self._prompt = body, field, prompt
        self.params = pick("sampling_params", body.sampling_params)
        self.has_logprobs = pick("return_logprob", body.return_logprob)
        self.start = pick("logprob_start_len", body.logprob_start_len) if self.has_logprobs else -1
        self.top = pick("top_logprobs_num", body.top_logprobs_num) if self.has_logprobs else 0
        listed: Any = body.token_ids_logprob
        listed = listed if not listed or isinstance(listed[0], int) else pick("token_ids_logprob", listed)
        self.listed: list[int] = listed if listed and self.has_logprobs else []
        check_num_tokens("token_ids_logprob", self.listed, MAX_SCORED_TOKENS)  # before each prompt gets a copy
        self.has_hidden_states = pick("return_hidden_states", body.return_hidden_states)
        self._processor = pick("custom_logit_processor", body.custom_logit_processor)
        by_path, by_id = (pick(name, getattr(body, name)) for name in ("lora_path", "lora_id"))
        if by_path and by_id and by_path != by_id:
            raise InvalidRequest("names another adapter than `lora_path`", "lora_id")
        self._adapter_field, self._adapter = ("lora_path", by_path) if by_path else ("lora_id", by_id or "")
        is_numbered = count is not None and isinstance(body.rid, str)
        self.rid = (f"{body.rid}_{index}" if is_numbered else pick("rid", body.rid or "")) or secrets.token_hex(16)
        self._salts = pick("extra_key", body.extra_key), pick("cache_salt", body.cache_salt)
        self._media: list[Media] = []
        for kind in ("image", "video", "audio"):
            data = getattr(body, name := f"{kind}_data")
            for entry in _listed(pick(name, data) if count and data else data):
                self._media += [link.media(kind, name) for link in _listed(entry)]
        if self._media and (field == "input_embeds" or body.session_params):
            raise InvalidRequest("cannot be used with `input_embeds` or `session_params`", self._media[0].field)

    def request(self, model: ServedModel) -> Request:
        body, p, is_embedded = self.body, self.params, self._field == "input_embeds"
        logprobs = pb.Logprobs(
            top=self.top,
            stage=pb.LOGPROB_STAGE_SCALED,
            prompt_from=min(self.start + 1, 2**31) if self.start >= 0 else None,
            token_ids=self.listed,
            entropy=body.return_entropy,
        )
        is_stated = "max_new_tokens" in p.model_fields_set
        grammar_field, grammar = p.wanted_grammar
        return Request(
            prompt=[0] * len(self._prompt) if is_embedded else self._prompt,
            embeddings=_pack(self._prompt, model.require_info().hidden_size) if is_embedded else b"",
            media=self._media,
            names=NAMES
            | PROCESSOR_NAMES
            | {"prompt": self._field, "grammar": grammar_field, "adapter": self._adapter_field},
            adapter=self._adapter,
            grammar=grammar,
            processor=p.processor_named(self._processor),
            n=p.n,
            seed=p.seed if p.sampling_seed is None else p.sampling_seed,
            sampling=p.wanted_sampling,
            stopping=p.wanted_stopping,
            default_max_new_tokens=None if is_stated else DEFAULT_NEW_TOKENS,
            logprobs=logprobs if self.has_logprobs or body.return_entropy else None,
            scores_only=p.max_new_tokens == 0 and bool(self.listed),
            hidden_states=self.has_hidden_states,
            priority=body.priority,
            cache_salt=json.dumps(self._salts, ensure_ascii=False) if any(self._salts) else "",
            stop=p.stop,
            stop_regex=p.stop_regex,
            keep_stop=p.no_stop_trim,
            skip_special_tokens=p.skip_special_tokens,
            tag=Tag(
                id=self.rid,
                conversation_id=body.conversation_id,
                is_logged=not body.no_logs,
                is_counted=body.log_metrics,
                labels=body.custom_labels,
                survives_abort=True,
            ),
        )


def split_items(body: NativeBody, model: ServedModel) -> tuple[list[Item], bool]:
    """The prompts, and whether the reply is an array."""
    given = [name for name in PROMPT_FIELDS if getattr(body, name) is not None]
    if len(given) != 1:
        raise InvalidRequest("Send exactly one of `text`, `input_ids` and `input_embeds`")
    for modality in set(body.modalities) - {None, "text"}:
        if not getattr(body, name := "image_data" if modality == "multi-images" else f"{modality}_data"):
            raise InvalidRequest(f"has {modality!r}, but there is no `{name}`", "modalities")
    prompts = inner = getattr(body, given[0])
    for _ in range(PROMPT_FIELDS.index(given[0])):  # one prompt is a list this deep
        inner = inner[0] if inner else None
    if not isinstance(inner, list):
        item = Item(body, given[0], prompts, 0, None)
        return [item], item.params.n > 1
    model.check_count(len(prompts), given[0])
    if not prompts:
        raise InvalidRequest("must not be empty", given[0])
    return [Item(body, given[0], prompt, i, len(prompts)) for i, prompt in enumerate(giving_way(prompts))], True


def _pack(rows: list[list[float]], hidden_size: int) -> bytes:
    problem = f"must have rows of {hidden_size} numbers that fit float32"
    values = array("f")
    for row in giving_way(rows):
        if len(row) != hidden_size or not isinstance(row[0], float):
            raise InvalidRequest(problem, "input_embeds")
        packed = array("f", row)
        if not math.isfinite(sum(packed)):
            raise InvalidRequest(problem, "input_embeds")
        values += packed
    return values.tobytes()
