"""What the dialects' request bodies have in common."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rules import MAX_LISTED_TOKENS
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.settings import MAX_ITEMS
from tokenloom_router.workers import give_way

Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(gt=0, lt=2**31)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Name = Annotated[str, Field(max_length=256)]
Folder = Annotated[str, Field(max_length=1000, pattern="^[^\x00]+$")]
Priority = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Labels = Annotated[dict[Name, Name], Field(max_length=100)]

MAX_MODELS = 4 * MAX_ITEMS  # in all of a body's lists: messages, parts, calls. Each takes about 600 bytes.


@dataclass
class _Tally:
    """Counts across the lists of one body."""

    num_models: int = 0


def _check_list(items: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    """Bounds a list at any depth, and checks a long one in slices: pydantic holds the GIL until it calls Python."""
    if not isinstance(items, list):
        return validate(items)
    if len(items) > MAX_ITEMS and not isinstance(items[0], int | float):
        raise InvalidRequest(f"may have {MAX_ITEMS} items, got {len(items)}", info.field_name)
    checked = []
    for start in range(0, len(items), MAX_ITEMS):
        give_way()
        try:
            checked += validate(items[start : start + MAX_ITEMS])
        except ValidationError as error:
            raise _shifted(error, start) if start else error from None
    if isinstance(info.context, _Tally) and checked and not isinstance(checked[0], int | float):
        info.context.num_models += sum(isinstance(item, BaseModel) for item in checked)
        if info.context.num_models > MAX_MODELS:
            raise InvalidRequest(f"The body's lists may have {MAX_MODELS} messages, parts and other objects in all")
    return checked


def _shifted(error: ValidationError, start: int) -> ValidationError:
    """Turns the index in a slice into that in its list."""
    problems: list[Any] = error.errors(include_url=False)
    for problem in problems:
        index, *within = problem["loc"]
        problem["loc"] = (start + index, *within)
    return ValidationError.from_exception_data(error.title, problems)


T = TypeVar("T")
# Without `fail_fast`, a long list of mistakes would take minutes to describe.
Many = Annotated[list[T], Field(fail_fast=True), WrapValidator(_check_list)]
Strings = Annotated[
    Many[str], BeforeValidator(lambda v: [v] if isinstance(v, str) and v else [] if v == "" else v, str | list[str])
]

# Fields that change the answer in some server that we stand in for, with the values at which they do not. A body
# that does not implement one refuses it. Other unknown fields are ignored, as they are upstream.
NEUTRAL: dict[str, list[object]] = {
    **{
        name: [False, "", [], {}, [None]]
        for name in """
            adapter_id allowed_token_ids audio bad_words chat_template custom_logit_processor dry_multiplier
            dynatemp_range ebnf echo function_call functions grammar guided_choice guided_grammar guided_json
            guided_regex ignore_eos json_schema logits_processors logprobs lora_path max_completion_tokens
            max_new_tokens max_tokens min_new_tokens min_tokens mirostat mm_processor_kwargs n_predict
            no_repeat_ngram_size no_stop_trim prompt_embeds regex repeat_last_n return_token_ids
            return_tokens_as_token_ids sampling_seed stop_regex stop_sequences stop_token_ids structural_tag
            structured_outputs suffix tool_prompt tools top_a truncate truncate_prompt_tokens use_beam_search watermark
            web_search_options xtc_probability frequency_penalty logit_bias min_p presence_penalty return_full_text
            audio_data custom_params image_data
            input_embeds lora_id return_bytes return_entropy return_hidden_states session_params
            cache_salt extra_key video_data sampling_params stop top_k top_logprobs top_n_tokens
            dimensions images instruction max_chunks_per_doc output_dimension prompt_name rank_fields
            input_type max_tokens_per_doc max_tokens_per_query raw_scores top_n truncation_side media_io_kwargs
        """.split()  # noqa: SIM905
    },
    **{name: [1] for name in ("best_of", "n", "num_beams", "top_p", "typical_p")},
    **{name: [1] for name in ("length_penalty", "repeat_penalty", "repetition_penalty")},
    **{name: [] for name in ("seed", "temperature", "include_stop_str_in_output", "add_special_tokens")},
    **{name: [True] for name in ("do_sample", "normalize", "skip_special_tokens", "use_activation")},
    "modalities": [[], ["text"]],
    "prompt_logprobs": [],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
}


def _check_size(value: object) -> object:
    if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:
        raise ValueError(f"it may have {MAX_LISTED_TOKENS} tokens")
    return value


class Fields(BaseModel):
    """Null means unset."""

    meaningful_nulls: ClassVar[set[str]] = set()

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        return cls.screened(data) if isinstance(data, dict) else data

    @classmethod
    def screened(cls, data: dict[str, Any]) -> dict[str, Any]:
        nulls = cls.meaningful_nulls
        return {name: value for name, value in data.items() if value is not None or name in nulls}


class Body(Fields):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    aliases: ClassVar[set[str]] = set()  # other names for its fields

    @classmethod
    def screened(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = super().screened(data)
        if len(data) > MAX_ITEMS and cls.model_config.get("extra") == "forbid":  # each would be an error to describe
            raise InvalidRequest(f"The body has {len(data)} fields, and unknown ones are not ignored here")
        for name, value in data.items():  # before a field's own validators look at each
            if isinstance(value, list) and len(value) > MAX_ITEMS and not isinstance(value[0], int | float):
                raise InvalidRequest(f"may have {MAX_ITEMS} items, got {len(value)}", name[:100])
        for name in sorted(data.keys() & NEUTRAL.keys()):
            if name in cls.model_fields or name in cls.aliases:
                continue
            if data.pop(name) not in NEUTRAL[name]:
                raise InvalidRequest("is not supported here", name)
        return data

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(data, context=_Tally())
        except ValidationError as error:
            # Of a union's failures, the one that got furthest says most.
            problem = max(error.errors(include_url=False), key=lambda e: len(e["loc"]))
            message = "is required" if problem["type"] == "missing" else f"is not valid: {problem['msg'][:500]}"
            raise InvalidRequest(message, _field_path(data, problem["loc"], problem["type"] == "missing")) from None


class SamplingBody(Body):
    """The fields that mean the same everywhere. Their ranges are checked with the rest of the sequence."""

    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[Count, float], BeforeValidator(_check_size)] = {}
    seed: Seed | None = None
    stop: Strings = []

    def sampling(self, **defaults: Any) -> pb.Sampling:
        values = defaults | self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if values.get("repeat_last_n") == 0:
            values.pop("repetition_penalty", None)
        values |= {name: max(0, values.get(name, 0)) for name in ("top_k", "repeat_last_n")}
        return pb.Sampling(**values)


_SAMPLING_FIELDS = set(SamplingBody.model_fields) - {"seed", "stop"}


def is_one_prompt(given: object) -> bool:
    """Whether it is a text or a list of token ids, and not a batch of those. An empty list is an empty batch."""
    return isinstance(given, str) or (isinstance(given, list) and bool(given) and isinstance(given[0], int))


def share_of(name: str, value: T | list[T], index: int, count: int | None) -> T:
    """One prompt's value of a field that a batch of `count` may give as a list."""
    if isinstance(value, list) and len(value) != count:
        raise InvalidRequest("may be a list only with one item for each prompt of a batch", name)
    return value[index] if isinstance(value, list) else value


def _field_path(data: Any, location: tuple[int | str, ...], is_missing: bool) -> str:
    """Pydantic's location, without the names of a union's branches."""
    path = []
    for step in location[: len(location) - is_missing]:
        if step in data if isinstance(data, dict) else isinstance(data, list) and step in range(len(data)):
            path.append(str(step)[:100])
            data = data[step]
    return ".".join(path + [str(location[-1])] * is_missing)
