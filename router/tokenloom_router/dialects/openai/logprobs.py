"""How tokens are named in logprobs, and vLLM's `prompt_logprobs`."""

import itertools

from typing_extensions import TypedDict

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.http.long_json import long_list
from tokenloom_router.serving.choice import Choice
from tokenloom_text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class Ranked(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, Ranked] | None]


def token_name(tokenizer: Tokenizer, id_: int, as_id: bool) -> str:
    """Part of a character is named by its bytes, as OpenAI does, so that alternatives stay apart."""
    if as_id:
        return f"token_id:{id_}"
    text = tokenizer.token_text(id_)
    raw = tokenizer.token_bytes(id_)
    if text.encode() == raw:
        return text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def logprob_of(token: pb.Token) -> float:
    return max(token.logprob, LOWEST_LOGPROB)


def alternatives(token: pb.Token, count: int) -> list[tuple[int, float]]:
    """Returns the id and the logprob of the `count` likeliest tokens at this one's position."""
    if count == 0:
        return []
    pairs = zip(token.top_ids[:count], token.top_logprobs[:count], strict=True)
    return [(id_, max(logprob, LOWEST_LOGPROB)) for id_, logprob in pairs]


def token_logprob(token: pb.Token, count: int, tokenizer: Tokenizer, as_ids: bool = False) -> TokenLogprob:
    """Returns a token's entry, with `count` alternatives, as chat and Responses have it."""

    def alternative(id_: int, logprob: float) -> Alternative:
        name = token_name(tokenizer, id_, as_ids)
        return {"token": name, "logprob": logprob, "bytes": list(tokenizer.token_bytes(id_))}

    top = [alternative(id_, logprob) for id_, logprob in alternatives(token, count)]
    return TokenLogprob(**alternative(token.id, logprob_of(token)), top_logprobs=top)


def prompt_logprobs(choice: Choice, count: int | None, tokenizer: Tokenizer) -> PromptLogprobs | None:
    """Returns an entry for each prompt token, with it and `count` alternatives by id. The first token has none."""
    if count is None:
        return None

    def ranked(id_: int, logprob: float, rank: int) -> Ranked:
        return {"logprob": logprob, "rank": rank, "decoded_token": tokenizer.token_text(id_)}

    def entry(token: pb.Token) -> dict[str, Ranked]:
        by_id = {str(token.id): ranked(token.id, logprob_of(token), token.rank)}
        for rank, (id_, logprob) in enumerate(alternatives(token, count), start=1):
            by_id[str(id_)] = ranked(id_, logprob, rank)
        return by_id

    return long_list(itertools.chain([None], map(entry, choice.prompt_tokens)))
