"""Paths that several dialects claim. The body's keys say which is meant."""

from starlette.types import ASGIApp

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects import openai, sglang, tgi, tokenization
from tokenloom_router.dialects.pooling import tei, vllm
from tokenloom_router.dialects.pooling.sglang import EncodeBody, Encoded, encode
from tokenloom_router.dialects.sglang import body as native
from tokenloom_router.dialects.sglang import generation
from tokenloom_router.dialects.sglang import reply as render
from tokenloom_router.http.endpoint import Endpoint, Exchange
from tokenloom_router.prompts.capabilities import capabilities, require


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
    return await tokenization.tokenize(exchange)


async def root(exchange: Exchange) -> ASGIApp:
    """The model's own task on `inputs`. Generation is streamed if `stream` is true, and otherwise an array of one."""
    is_pooling = exchange.model.is_serving and "pool" in capabilities(exchange.model.require_info())
    return await (tei.root if is_pooling else tgi.root)(exchange)


async def classify(exchange: Exchange) -> ASGIApp:
    """Class scores: vLLM's way with `input` or `messages`, or SGLang's with `text` or `input_ids`."""
    require(exchange.model.require_info(), "classify")
    return await (encode if exchange.has("text", "input_ids") else vllm.classify)(exchange)


async def score(exchange: Exchange) -> ASGIApp:
    """With `query`, SGLang's probabilities of label tokens after it and each item. Otherwise as /score."""
    if exchange.has("query", "label_token_ids"):
        exchange.errors = sglang.ERRORS
        return await generation.score(exchange)
    return await vllm.score(exchange)


async def rerank(exchange: Exchange) -> ASGIApp:
    """Rank by a query: vLLM's way with `documents`, or TEI's with `texts`."""
    return await (tei.rerank if exchange.has("texts") else vllm.rerank)(exchange)


_TOKENIZE = tokenization.TokenizeText | tokenization.TokenizeChat

ENDPOINTS = [
    Endpoint(
        "POST",
        "/",
        root,
        tgi.ERRORS,
        tgi.GenerateBody | tei.RootBody,
        list[tgi.Generated] | tgi.Generated | tei.RootReply,
        event=tgi.StreamEvent,
    ),
    Endpoint(
        "POST PUT",
        "/classify",
        classify,
        openai.ERRORS,
        vllm.InputBody | EncodeBody,
        vllm.Items | Encoded | list[Encoded],
        other_errors=[sglang.SglangError],
    ),
    Endpoint(
        "POST",
        "/v1/score",
        score,
        openai.ERRORS,
        vllm.ScoreBody | generation.ScoreBody,
        vllm.Items | generation.Scores,
        other_errors=[sglang.SglangError],
    ),
    Endpoint(
        "POST",
        "/rerank",
        rerank,
        openai.ERRORS,
        vllm.RerankBody | tei.RerankBody,
        vllm.Ranking | list[tei.Rank],
        other_errors=[tei.TeiError],
    ),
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
        list[tgi.Span] | tokenization.Tokenized,
        other_errors=[tgi.TgiError],
    ),
    Endpoint("POST", "/v1/tokenize", tokenization.tokenize, openai.ERRORS, _TOKENIZE, tokenization.Tokenized),
    Endpoint(
        "POST",
        "/detokenize",
        tokenization.detokenize,
        openai.ERRORS,
        tokenization.DetokenizeBody,
        tokenization.Detokenized,
    ),
    Endpoint(
        "POST",
        "/v1/detokenize",
        tokenization.detokenize,
        openai.ERRORS,
        tokenization.DetokenizeBody,
        tokenization.Detokenized,
    ),
]
