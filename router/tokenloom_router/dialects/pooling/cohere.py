"""Cohere's embeddings. Its reranking has vLLM's shape, and is in `vllm.py`."""

import base64
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import Many, Positive
from tokenloom_router.dialects.pooling.job import DOCUMENT_PROMPTS, QUERY_PROMPTS, PoolingJob, Values, large_json
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.prompts.capabilities import require

EmbeddingType = Literal["float", "base64", "binary", "ubinary"]

_ENCODERS: dict[EmbeddingType, Callable[[Values], object]] = {
    "float": lambda vector: vector.tolist(),
    "base64": lambda vector: base64.b64encode(vector.tobytes()).decode(),
    "ubinary": lambda vector: np.packbits(vector > 0).tolist(),
    "binary": lambda vector: (np.packbits(vector > 0).astype(int) - 128).tolist(),
}
_PROMPTS = {"search_query": QUERY_PROMPTS, "search_document": DOCUMENT_PROMPTS}


class CohereBody(Body):
    model: str = ""
    texts: Many[str]
    input_type: Literal["search_query", "search_document", "classification", "clustering"] | None = None
    embedding_types: Annotated[Many[EmbeddingType], Field(min_length=1, max_length=4)] | None = None
    output_dimension: Positive | None = None
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: Positive | None = None


class CohereEmbeddings(TypedDict):
    id: str
    response_type: Literal["embeddings_floats", "embeddings_by_type"]
    embeddings: list[list[float]] | dict[str, list[Any]]
    texts: list[str]
    meta: dict[str, Any]


async def embed(exchange: Exchange) -> ASGIApp:
    """A vector for each text."""
    if exchange.has("inputs"):
        raise InvalidRequest("is not supported here: send `texts`", "inputs")
    body = await exchange.parse(CohereBody)
    exchange.model.check_name(body.model)
    require(exchange.model.require_info(), "embed")
    job = _job(exchange, body)
    vectors = await job.run(body.texts)
    version = "1" if exchange.http.url.path.startswith("/v1/") else "2"
    is_plain = version == "1" and not body.embedding_types  # a list of vectors, and not such a list for each type

    def reply() -> CohereEmbeddings:
        kinds = body.embedding_types or ["float"]
        by_type: dict[str, Any] = {kind: long_list(map(_ENCODERS[kind], vectors)) for kind in kinds}
        return CohereEmbeddings(
            id=secrets.token_hex(16),
            response_type="embeddings_floats" if is_plain else "embeddings_by_type",
            embeddings=by_type["float"] if is_plain else by_type,
            texts=body.texts,
            meta={"api_version": {"version": version}, "billed_units": {"input_tokens": job.num_tokens}},
        )

    return await large_json(reply)


def _job(exchange: Exchange, body: CohereBody) -> PoolingJob:
    job = PoolingJob(
        exchange=exchange,
        input_field="texts",
        truncate_hint="set `truncate` to END",
        truncate_side="left" if body.truncate == "START" else "right",
        dimensions=body.output_dimension,
    )
    limit = exchange.model.max_input_tokens()
    if body.max_tokens:
        job.truncate = min(body.max_tokens, limit)
    elif body.truncate:
        job.truncate = 0 if body.truncate == "NONE" else limit
    if body.input_type:
        job.prefer_prompts([body.input_type, *_PROMPTS.get(body.input_type, ())])
    return job
