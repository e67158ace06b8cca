"""Paths that several dialects claim. The body's keys say which is meant."""

from starlette.types import ASGIApp

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects import openai, sglang, tgi, tokens
from tokenloom_router.dialects.sglang import native, render
from tokenloom_router.endpoint import Endpoint, Exchange


async def generate(exchange: Exchange) -> ASGIApp:
    """Generate: TGI's way with `inputs`, or SGLang's with `text`, `input_ids` or `input_embeds`."""
    is_tgi, is_sglang = exchange.has("inputs"), exchange.has(*native.PROMPT_FIELDS)
    if is_tgi == is_sglang:
        exchange.errors = sglang.ERRORS if exchange.has("sampling_params") else tgi.errors_for(exchange)
        raise InvalidRequest("Send either `inputs` (TGI) or one of `text`, `input_ids` and `input_embeds` (SGLang)")
    return await (tgi.generate if is_tgi else sglang.generate)(exchange)


async def tokenize(exchange: Exchange) -> ASGIApp:
    """Tokenize: TGI's way with `inputs`, or vLLM's and SGLang's with `prompt` or `messages`."""
    if exchange.has("inputs"):
        exchange.errors = tgi.ERRORS
        return await tgi.tokenize(exchange)
    return await tokens.tokenize(exchange)


_TOKENIZE = tokens.TokenizeText | tokens.TokenizeChat

ENDPOINTS = [
    Endpoint(
        "POST PUT",
        "/generate",
        generate,
        tgi.ERRORS,
        tgi.GenerateBody | native.NativeBody,
        tgi.Generated | render.Reply | list[render.Reply],
        event=render.Reply,
        other_errors=[sglang.SglangError],
    ),
    Endpoint(
        "POST",
        "/tokenize",
        tokenize,
        openai.ERRORS,
        tgi.GenerateBody | _TOKENIZE,
        list[tgi.Span] | tokens.Tokenized,
        other_errors=[tgi.TgiError],
    ),
    Endpoint("POST", "/v1/tokenize", tokens.tokenize, openai.ERRORS, _TOKENIZE, tokens.Tokenized),
    Endpoint("POST", "/detokenize", tokens.detokenize, openai.ERRORS, tokens.DetokenizeBody, tokens.Detokenized),
    Endpoint("POST", "/v1/detokenize", tokens.detokenize, openai.ERRORS, tokens.DetokenizeBody, tokens.Detokenized),
]
