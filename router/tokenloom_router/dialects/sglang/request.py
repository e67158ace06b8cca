"""The requests that a body of SGLang's `/generate` makes, one for each of its prompts."""

import json
import math
import secrets
from array import array
from typing import Any, cast

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rules import MAX_SCORED_TOKENS, check_num_tokens
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.fields import T, share_of
from tokenloom_router.dialects.common.guidance import PROCESSOR_NAMES
from tokenloom_router.dialects.sglang.body import DEFAULT_NEW_TOKENS, PROMPT_FIELDS, NativeBody, as_list
from tokenloom_router.request import Media, Request, Tag
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.workers import giving_way

NAMES = {
    "top_logprobs": "top_logprobs_num",
    "logprobs.token_ids": "token_ids_logprob",
    "logprobs.prompt_from": "logprob_start_len",
    "cache_salt": "extra_key",
    **PROCESSOR_NAMES,
}
_PROMPT_DEPTHS = {"text": 0, "input_ids": 1, "input_embeds": 2}  # of the lists in one prompt; a batch has one more

_AdapterNames = str | list[str | None] | None


class BatchItem:
    """One prompt of a body, with its share of the fields that a batch may give as lists."""

    def __init__(self, body: NativeBody, prompt_field: str, prompt: Any, index: int, batch_size: int | None) -> None:
        """`batch_size` is None if the body has a single prompt, and not a list of them."""
        self.body = body
        self._prompt_field = prompt_field
        self._prompt = prompt
        self._index = index
        self._batch_size = batch_size

        self.params = self._share("sampling_params", body.sampling_params)
        self.has_logprobs = self._share("return_logprob", body.return_logprob)
        self.logprob_start = self._share("logprob_start_len", body.logprob_start_len) if self.has_logprobs else -1
        self.num_alternatives = self._share("top_logprobs_num", body.top_logprobs_num) if self.has_logprobs else 0
        self.scored_ids = self._own_scored_ids()
        self._has_hidden_states = self._share("return_hidden_states", body.return_hidden_states)
        self._processor_name = self._share("custom_logit_processor", body.custom_logit_processor)
        self._adapter_field, self._adapter = self._own_adapter()
        self._id = self._own_id()
        self._salts = [self._share("extra_key", body.extra_key), self._share("cache_salt", body.cache_salt)]
        self._media = self._own_media()

    def request(self, model: ServedModel) -> Request:
        body = self.body
        params = self.params
        grammar_field, grammar = params.wanted_grammar
        prompt = self._prompt
        embeddings = b""
        if self._prompt_field == "input_embeds":
            embeddings = _pack(self._prompt, model.require_info().hidden_size)
            prompt = [0] * len(self._prompt)  # placeholders
        return Request(
            prompt=prompt,
            embeddings=embeddings,
            media=self._media,
            names=NAMES | {"prompt": self._prompt_field, "grammar": grammar_field, "adapter": self._adapter_field},
            adapter=self._adapter,
            grammar=grammar,
            processor=params.processor_named(self._processor_name),
            n=params.n,
            seed=params.seed if params.sampling_seed is None else params.sampling_seed,
            sampling=params.wanted_sampling,
            stopping=params.wanted_stopping,
            default_max_new_tokens=None if params.states_max_new_tokens else DEFAULT_NEW_TOKENS,
            logprobs=self._logprobs() if self.has_logprobs or body.return_entropy else None,
            scores_only=params.max_new_tokens == 0 and bool(self.scored_ids),
            hidden_states=self._has_hidden_states,
            priority=body.priority,
            cache_salt=json.dumps(self._salts, ensure_ascii=False) if any(self._salts) else "",
            stop=params.stop,
            stop_regex=params.stop_regex,
            keep_stop=params.no_stop_trim,
            skip_special_tokens=params.skip_special_tokens,
            tag=Tag(
                id=self._id,
                conversation_id=body.conversation_id,
                is_logged=not body.no_logs,
                is_counted=body.log_metrics,
                labels=body.custom_labels,
                survives_abort=True,
            ),
        )

    def _logprobs(self) -> pb.Logprobs:
        return pb.Logprobs(
            top=self.num_alternatives,
            stage=pb.LOGPROB_STAGE_SCALED,
            prompt_from=self.logprob_start + 1 if self.logprob_start >= 0 else None,  # the first is listed unscored
            token_ids=self.scored_ids,
            entropy=self.body.return_entropy,
        )

    def _share(self, name: str, value: T | list[T]) -> T:
        return share_of(name, value, self._index, self._batch_size)

    def _own_scored_ids(self) -> list[int]:
        """Returns the tokens whose logprobs are wanted at every position."""
        given: Any = self.body.token_ids_logprob
        is_per_prompt = given and not isinstance(given[0], int)
        if is_per_prompt:
            given = self._share("token_ids_logprob", given)
        ids: list[int] = given if given and self.has_logprobs else []
        check_num_tokens("token_ids_logprob", ids, MAX_SCORED_TOKENS)  # before each prompt gets a copy
        return ids

    def _own_adapter(self) -> tuple[str, str]:
        """Returns the field that names the adapter, and its name."""
        by_path = self._share("lora_path", cast(_AdapterNames, self.body.lora_path))
        by_id = self._share("lora_id", cast(_AdapterNames, self.body.lora_id))
        if not by_path:
            return "lora_id", by_id or ""
        if by_id and by_id != by_path:
            raise InvalidRequest("names another adapter than `lora_path`", "lora_id")
        return "lora_path", by_path

    def _own_id(self) -> str:
        given = self.body.rid
        if self._batch_size is not None and isinstance(given, str):
            return f"{given}_{self._index}"
        return self._share("rid", given or "") or secrets.token_hex(16)

    def _own_media(self) -> list[Media]:
        media: list[Media] = []
        for kind in ("image", "video", "audio"):
            field = f"{kind}_data"
            given = getattr(self.body, field)
            if self._batch_size and given:
                given = self._share(field, given)
            for entry in as_list(given):
                media += [link.media(kind, field) for link in as_list(entry)]
        if media and (self._prompt_field == "input_embeds" or self.body.session_params):
            raise InvalidRequest("cannot be used with `input_embeds` or `session_params`", media[0].field)
        return media


def split_items(body: NativeBody, model: ServedModel) -> tuple[list[BatchItem], bool]:
    """Returns the body's prompts, and whether its reply is an array."""
    given_fields = [name for name in PROMPT_FIELDS if getattr(body, name) is not None]
    if len(given_fields) != 1:
        raise InvalidRequest("Send exactly one of `text`, `input_ids` and `input_embeds`")
    _check_modalities(body)
    (field,) = given_fields
    given = getattr(body, field)
    if not _is_batch(given, _PROMPT_DEPTHS[field]):
        item = BatchItem(body, field, given, index=0, batch_size=None)
        return [item], item.params.n > 1
    model.check_count(len(given), field)
    if not given:
        raise InvalidRequest("must not be empty", field)
    return [BatchItem(body, field, prompt, index, len(given)) for index, prompt in enumerate(giving_way(given))], True


def _is_batch(given: Any, prompt_depth: int) -> bool:
    for _ in range(prompt_depth):
        given = given[0] if given else None
    return isinstance(given, list)


def _check_modalities(body: NativeBody) -> None:
    for modality in set(body.modalities) - {None, "text"}:
        field = "image_data" if modality == "multi-images" else f"{modality}_data"
        if not getattr(body, field):
            raise InvalidRequest(f"has {modality!r}, but there is no `{field}`", "modalities")


def _pack(rows: list[list[float]], hidden_size: int) -> bytes:
    """Returns a prompt's embeddings as float32."""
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
