"""The request fields that chat and completions share."""

import secrets
from typing import Annotated, Literal

from pydantic import Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.tracing import MAX_ID_CHARACTERS, REQUEST_ID
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import Count, Labels, Many, Name, Positive, Priority, TokenId
from tokenloom_router.dialects.common.guidance import PROCESSOR_NAMES, GuidedBody, processor_of
from tokenloom_router.dialects.common.sampling import SamplingBody
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.request import Request, Tag
from tokenloom_router.serving.served_model import ServedModel

NAMES = {"truncate": "truncate_prompt_tokens", "min_new_tokens": "min_tokens", **PROCESSOR_NAMES}
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # from generation_config.json


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiBody(Body):
    """The fields of every body in OpenAI's style, including those of the routes that pool."""

    model: str = ""
    truncate_prompt_tokens: Positive | Literal[-1] | None = None
    request_id: Name | None = None
    priority: Priority = 0  # as in vLLM, lower runs first
    cache_salt: Annotated[str, Field(max_length=128)] = ""
    custom_labels: Labels = {}

    def tag(self, model: ServedModel, id_: str | None) -> Tag:
        """Labels that are not declared are left out, as on SGLang's OpenAI routes."""
        labels = {name: value for name, value in self.custom_labels.items() if name in model.options.custom_labels}
        return Tag(id=id_ or secrets.token_hex(16), labels=labels)

    def reply_id(self, exchange: Exchange, prefix: str) -> str:
        """The id comes from the client's header, or else from its body, or else is random."""
        from_header = exchange.http.headers.get(REQUEST_ID, "")[:MAX_ID_CHARACTERS]
        return prefix + (from_header or self.request_id or secrets.token_hex(16))


class GenerationBody(SamplingBody, GuidedBody, OpenAiBody):
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    lora_path: Name = ""
    n: Positive = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: Many[TokenId] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncation_side: Literal["left", "right"] = "left"
    allowed_token_ids: Annotated[Many[TokenId], Field(min_length=1)] | None = None
    bad_words: Many[str] = []
    echo: bool = False
    prompt_logprobs: Annotated[int, Field(ge=0, le=100)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def base_request(self, model: ServedModel, id_: str | None, max_tokens: int | None) -> Request:
        """Returns a request with the fields above. Its prompt, and whatever else differs, is for the caller to set."""
        model.check_name(self.model)
        named_adapter = model.adapter_for(self.model)
        if self.lora_path and named_adapter and named_adapter != self.lora_path:
            raise InvalidRequest("names another adapter than `model`", "lora_path")
        if "stream_options" in self.model_fields_set and not self.stream:
            raise InvalidRequest("needs `stream`", "stream_options")
        grammar_field, grammar = self.wanted_grammar()
        return Request(
            prompt="",
            names=NAMES | {"grammar": grammar_field, "adapter": "lora_path" if self.lora_path else "model"},
            adapter=self.lora_path or named_adapter,
            grammar=grammar,
            processor=processor_of(self.custom_logit_processor, self.custom_params),
            tag=self.tag(model, id_),
            bad_words=self.bad_words,
            stops_before=self.min_tokens,
            truncate=self.truncate_prompt_tokens,
            truncate_side=self.truncation_side,
            n=self.n,
            seed=self.seed,
            sampling=self._wanted_sampling(model),
            stopping=pb.Stopping(
                max_new_tokens=max_tokens,
                min_new_tokens=self.min_tokens,
                stop_token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
            ),
            priority=-self.priority,
            cache_salt=self.cache_salt,
            stop=self.stop,
            keep_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
        )

    def wanted_logprobs(self, top: int | None, scores_prompt: bool = False) -> pb.Logprobs | None:
        """`top` is the number of alternatives for each new token, or None if their logprobs are not wanted."""
        if top is None and self.prompt_logprobs is None:
            return None
        prompt_from = 1 if scores_prompt or self.prompt_logprobs is not None else None
        return pb.Logprobs(top=max(top or 0, self.prompt_logprobs or 0), prompt_from=prompt_from)

    def _wanted_sampling(self, model: ServedModel) -> pb.Sampling:
        defaults = {"temperature": 1}
        for name in MODEL_DEFAULTS:
            if model.generation_config.get(name) is not None:
                defaults[name] = model.generation_config[name]
        sampling = self.sampling(**defaults, allowed_token_ids=self.allowed_token_ids)
        if self.top_p == 0:  # leaves only the likeliest token
            sampling.ClearField("top_p")
            sampling.temperature = min(sampling.temperature, 0)  # a negative one is still refused
        return sampling
