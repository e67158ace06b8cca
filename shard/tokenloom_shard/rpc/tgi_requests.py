"""Translates a request of TGI's shard service into one of ours."""

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.tgi import generate_pb2 as tgi
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.streams import check_num_entries
from tokenloom_shard.settings import GrpcSettings

# What TGI calls the fields that our errors name.
FIELD_NAMES = {
    "prompt_ids": "inputs",
    "text": "inputs",
    "stop": "stop_sequences",
    "adapter": "adapter_id",
    "share_penalty": "frequency_penalty",
    "top_logprobs": "top_n_tokens",
    "logprobs.top": "top_n_tokens",
}
_NEUTRAL = (0, 1)  # 1 changes nothing, and 0, which TGI's router never sends, is an unset field


def translate(request: tgi.Request, settings: GrpcSettings) -> pb.GenerateRequest:
    text = _text_of(request)
    stopping = request.stopping_parameters
    if not stopping.max_new_tokens:
        raise InvalidRequest("must be at least 1", "max_new_tokens")
    prompt_from = 1 if request.prefill_logprobs else None
    sequence = pb.Sequence(
        sampling=_sampling(request.parameters, settings),
        stopping=pb.Stopping(max_new_tokens=stopping.max_new_tokens, ignore_eos=stopping.ignore_eos_token),
        logprobs=pb.Logprobs(top=request.top_n_tokens, stage=pb.LOGPROB_STAGE_SAMPLED, prompt_from=prompt_from),
        grammar=_grammar(request.parameters),
        adapter=request.adapter_id,
    )
    return pb.GenerateRequest(
        text=text,
        sequence=sequence,
        stop=stopping.stop_sequences,
        keep_stop=True,
        add_special_tokens=request.add_special_tokens,
        truncate=request.truncate,
    )


def _text_of(request: tgi.Request) -> str:
    chunks = request.input_chunks.chunks
    check_num_entries(chunks, "input_chunks")
    if any(chunk.HasField("image") for chunk in chunks):
        raise InvalidRequest("may have only text", "input_chunks")
    text = "".join(chunk.text for chunk in chunks) or request.inputs
    if not text:
        raise InvalidRequest("must not be empty", "inputs")
    return text


def _sampling(parameters: tgi.NextTokenChooserParameters, settings: GrpcSettings) -> pb.Sampling:
    """As in TGI, any setting that shapes the distribution turns sampling on. A temperature of zero is still greedy."""
    shaping = (parameters.temperature, parameters.top_p, parameters.typical_p)
    is_sampling = parameters.do_sample or parameters.top_k or any(value not in _NEUTRAL for value in shaping)
    watermark = pb.Watermark(gamma=settings.watermark_gamma, delta=settings.watermark_delta)
    return pb.Sampling(
        temperature=parameters.temperature if is_sampling else 0,
        top_k=parameters.top_k,
        top_p=_unless_neutral(parameters.top_p),
        typical_p=_unless_neutral(parameters.typical_p),
        seed=parameters.seed,
        repetition_penalty=_unless_neutral(parameters.repetition_penalty),
        share_penalty=parameters.frequency_penalty,
        watermark=watermark if parameters.watermark else None,
    )


def _unless_neutral(value: float) -> float | None:
    return None if value in _NEUTRAL else value


def _grammar(parameters: tgi.NextTokenChooserParameters) -> pb.Grammar | None:
    if not parameters.grammar:
        return None
    if parameters.grammar_type == tgi.GRAMMAR_TYPE_JSON:
        return pb.Grammar(json_schema=parameters.grammar)
    if parameters.grammar_type == tgi.GRAMMAR_TYPE_REGEX:
        return pb.Grammar(regex=parameters.grammar)
    raise InvalidRequest("must be JSON or REGEX if there is a grammar", "grammar_type")
