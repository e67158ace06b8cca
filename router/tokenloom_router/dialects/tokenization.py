"""Tokenizing and detokenizing as vLLM and SGLang offer them. Their shapes overlap, and one reply suits both."""

from array import array
from typing import cast

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rules import check_token_ids
from tokenloom_router.dialects.common.body import Body, Many, TokenId
from tokenloom_router.dialects.openai.chat import ChatBody
from tokenloom_router.http.endpoint import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import Json
from tokenloom_router.workers import giving_way, off_loop

MAX_CHARACTERS = 4_000_000
MAX_TOKENS = 1_000_000


class TokenizeText(Body):
    prompt: str | Many[str]
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatBody):
    return_token_strs: bool = False


class Tokenized(TypedDict):
    count: int | list[int]
    max_model_len: int
    tokens: list[int] | list[list[int]]
    token_strs: list[str] | list[list[str]] | None


class DetokenizeBody(Body):
    tokens: Many[TokenId] | Many[Many[TokenId]]
    skip_special_tokens: bool | None = None


class Detokenized(TypedDict):
    prompt: str | list[str]  # vLLM's: by default with special tokens
    text: str | list[str]  # SGLang's: by default without


def check_length(text: str, field: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequest(f"may have {MAX_CHARACTERS} characters, got {len(text)}", field)
    return text


async def tokenize(exchange: Exchange) -> ASGIApp:
    """The tokens of a text, of several, or of a conversation."""
    model = exchange.model
    body = await exchange.parse(TokenizeChat) if exchange.has("messages") else await exchange.parse(TokenizeText)
    prompt = body.prompt if isinstance(body, TokenizeText) else await body.expanded(model)
    texts, pick = ([prompt], 0) if isinstance(prompt, str) else (prompt, slice(None))
    model.check_count(len(texts), "prompt")
    check_length("".join(texts), "prompt")

    def work() -> Json:
        ids = [array("I", model.tokenizer.each_id(text, body.add_special_tokens)) for text in texts]
        spellings = [long_list(map(model.tokenizer.spelling, row)) for row in ids]
        reply = Tokenized(
            count=list(map(len, ids))[pick],
            max_model_len=model.require_info().limits.max_total_tokens,
            tokens=list(map(long_list, ids))[pick],
            token_strs=spellings[pick] if body.return_token_strs else None,
        )
        return Json(reply)

    return await off_loop(work)


async def detokenize(exchange: Exchange) -> ASGIApp:
    """The text of a list of tokens, or of several."""
    body, model = await exchange.parse(DetokenizeBody), exchange.model
    is_batch = bool(body.tokens) and isinstance(body.tokens[0], list)
    rows = cast(list[list[int]], body.tokens if is_batch else [body.tokens])
    model.check_count(len(rows), "tokens")
    if sum(map(len, rows)) > MAX_TOKENS:
        raise InvalidRequest(f"may have {MAX_TOKENS} ids", "tokens")

    def decode(skips: bool) -> str | list[str]:
        texts = [model.tokenizer.decode(row, skips) for row in rows]
        return texts if is_batch else texts[0]

    def work() -> Json:
        for row in giving_way(rows):
            check_token_ids("tokens", row, model.require_info().vocab_size)
        if body.skip_special_tokens is None:
            return Json(Detokenized(prompt=decode(False), text=decode(True)))
        text = decode(body.skip_special_tokens)
        return Json(Detokenized(prompt=text, text=text))

    return await off_loop(work)
