"""vLLM's scoring and reranking. Its other pooling routes are in `openai.py`."""

from pydantic import AliasChoices, Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import Count, Many
from tokenloom_router.dialects.openai.messages import Message, Part
from tokenloom_router.dialects.pooling.job import PoolingJob, best_first, large_json
from tokenloom_router.dialects.pooling.openai import Envelope, Item, PoolingBase
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import Json
from tokenloom_router.workers import giving_way, off_loop

# vLLM has had several names for the queries and the documents.
SCORE_KEYS = [("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")]


class Content(Body):
    """vLLM's form has `content`, and Cohere's `text`."""

    content: Many[Part] | str = Field(validation_alias=AliasChoices("content", "text"))


Texts = str | Content | Many[str | Content]


class PairBase(PoolingBase):
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0

    async def score(
        self, exchange: Exchange, documents_field: str, queries: Texts, documents: Texts
    ) -> tuple[PoolingJob, list[float]]:
        job = self.job(exchange, "score", id_prefix="score-", input_field=documents_field)
        job.text_limits = (self.max_tokens_per_query, self.max_tokens_per_doc)
        if self.max_tokens_per_doc:  # it may be above the model's limit
            job.truncate = self.truncate_prompt_tokens or -1
        query_texts = await off_loop(_texts, queries, "query")
        document_texts = await off_loop(_texts, documents, documents_field)
        return job, await job.score(query_texts, document_texts)


class ScoreBody(PairBase):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None

    def given_keys(self) -> tuple[str, str]:
        """Returns the names under which this body has its queries and its documents."""
        given = {name for pair in SCORE_KEYS for name in pair if getattr(self, name) is not None}
        for pair in SCORE_KEYS:
            if given == set(pair):
                return pair
        pairs = ", or ".join(f"`{queries}` and `{documents}`" for queries, documents in SCORE_KEYS)
        raise InvalidRequest(f"Send one pair of keys: {pairs}")


class RerankBody(PairBase):
    query: str | Content
    documents: Texts
    top_n: Count = 0
    return_documents: bool = True


class Rank(TypedDict):
    index: int
    document: dict[str, str | None] | None
    relevance_score: float


class Ranking(Envelope):
    results: list[Rank]


async def score(exchange: Exchange) -> ASGIApp:
    """How well each pair of texts matches: by a cross-encoder, or by the cosine of their embeddings."""
    body = await exchange.parse(ScoreBody)
    queries_field, documents_field = body.given_keys()
    queries = getattr(body, queries_field)
    documents = getattr(body, documents_field)
    job, scores = await body.score(exchange, documents_field, queries, documents)
    data = [Item(index=index, object="score", score=value) for index, value in enumerate(scores)]
    return Json(body.envelope(job) | {"data": data})


async def rerank(exchange: Exchange) -> ASGIApp:
    """Documents by how well they match a query, the best first."""
    body = await exchange.parse(RerankBody)
    job, scores = await body.score(exchange, "documents", body.query, body.documents)
    texts = await off_loop(_texts, body.documents, "documents")
    results = (
        Rank(
            index=index,
            document={"text": texts[index], "multi_modal": None} if body.return_documents else None,
            relevance_score=scores[index],
        )
        for index in best_first(scores)[: body.top_n or None]
    )
    return await large_json(lambda: body.envelope(job) | {"results": long_list(results)})


def _texts(given: Texts, field: str) -> list[str]:
    items = giving_way(given if isinstance(given, list) else [given])
    return [item if isinstance(item, str) else Message(role="", content=item.content).text(field) for item in items]
