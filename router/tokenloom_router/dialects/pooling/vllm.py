"""OpenAI's embeddings, and vLLM's pooling, classification, scoring and reranking."""

import base64
import itertools
import json
import time
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, Field
from starlette.responses import Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.body import Body, Count, Many, Positive, TokenId, is_one_prompt
from tokenloom_router.dialects.openai.body import OpenAiBody
from tokenloom_router.dialects.openai.messages import Conversation, Message, Part
from tokenloom_router.dialects.pooling.job import Job, Values, best_first, large_json, long_array
from tokenloom_router.http.endpoint import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import Json
from tokenloom_router.prompts.capabilities import Capability, require, task_name
from tokenloom_router.workers import giving_way, off_loop

MAX_DESCRIBED = 512  # clients refuse a header of over 64 KiB
SCORE_KEYS = [("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")]


class PoolingBase(OpenAiBody):
    aliases = {"normalize"}

    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = Field(
        None,
        validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax"),
    )

    def job(self, exchange: Exchange, capability: Capability, prefix: str, name: str) -> Job:
        exchange.model.check_name(self.model)
        require(exchange.model.require_info(), capability)
        fields = {
            "tag": self.tag(exchange.model, self.reply_id(exchange, prefix)),
            "truncate": self.truncate_prompt_tokens,
            "truncate_side": self.truncation_side,
            "priority": -self.priority,
            "cache_salt": self.cache_salt,
        }
        hint = "set `truncate_prompt_tokens` to -1"
        return Job(exchange=exchange, name=name, truncate_hint=hint, activation=self.use_activation, fields=fields)

    def envelope(self, job: Job) -> dict[str, Any]:
        usage = {"prompt_tokens": job.num_tokens, "total_tokens": job.num_tokens, "completion_tokens": 0}
        name = job.exchange.model.check_name(self.model)
        return {
            "id": job.fields["tag"].id,
            "object": "list",
            "created": int(time.time()),
            "model": name,
            "usage": usage,
        }


class InputBody(PoolingBase):
    input: str | Many[str] | Many[TokenId] | Many[Many[TokenId]] | None = None
    messages: Many[Any] | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None

    async def run(self, job: Job) -> list[Values]:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequest("Send exactly one of `input` and `messages`")
        job.prompt_name, job.fields["add_special_tokens"] = self.prompt_name, self.add_special_tokens
        if self.input is None:
            data = job.exchange.json
            known = {name: data[name] for name in Conversation.model_fields if name in data}
            known["add_generation_prompt"] = known.get("add_generation_prompt") or False
            chat = await off_loop(Conversation.parse, known)
            job.name, job.fields["add_special_tokens"] = "messages", chat.add_special_tokens
            return await job.run([await off_loop(chat.render, job.exchange.model)])
        return await job.run(self.inputs())

    def inputs(self) -> list[Any]:
        return [self.input] if is_one_prompt(self.input) else list(self.input or [])


class PoolingBody(InputBody):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    async def run(self, job: Job) -> list[Values]:
        if self.encoding_format == "bytes" and len(self.inputs()) > MAX_DESCRIBED:
            problem = f"bytes describes at most {MAX_DESCRIBED} inputs, in a header; use bytes_only or base64"
            raise InvalidRequest(problem, "encoding_format")
        return await super().run(job)

    def reply(self, job: Job, results: list[Values], kind: str, key: str) -> ASGIApp:
        envelope = self.envelope(job)
        if self.encoding_format in ("float", "base64"):
            encode = long_array if self.encoding_format == "float" else self._base64
            items = ({"index": i, "object": kind, key: encode(one)} for i, one in enumerate(results))
            return Json(envelope | {"data": long_list(items)})
        parts, common = list(map(self._pack, results)), {"embed_dtype": self.embed_dtype, "endianness": self.endianness}
        spans = enumerate(itertools.pairwise([0, *itertools.accumulate(map(len, parts))]))
        data = [
            common | {"index": i, "start": start, "end": end, "shape": results[i].shape} for i, (start, end) in spans
        ]
        headers = {"metadata": json.dumps(envelope | {"data": data})} if self.encoding_format == "bytes" else {}
        return Response(b"".join(parts), headers=headers, media_type="application/octet-stream")

    def _base64(self, values: Values) -> str:
        return base64.b64encode(self._pack(values)).decode()

    def _pack(self, values: Values) -> bytes:
        order = ">" if self.endianness == "big" else "<"
        if self.embed_dtype == "bfloat16":  # the upper half, rounded to even
            bits = values.view(np.uint32)
            return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(f"{order}u2").tobytes()
        return values.astype(f"{order}f{2 if self.embed_dtype == 'float16' else 4}").tobytes()


class EmbeddingBody(PoolingBody):
    task: Literal["embed"] = "embed"
    dimensions: Positive | None = None


class Content(Body):
    """vLLM's form has `content`, and Cohere's `text`."""

    content: Many[Part] | str = Field(validation_alias=AliasChoices("content", "text"))


Texts = str | Content | Many[str | Content]


class PairBase(PoolingBase):
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0

    async def score(self, exchange: Exchange, name: str, queries: Texts, documents: Texts) -> tuple[Job, list[float]]:
        job = self.job(exchange, "score", "score-", name)
        job.text_limits = (self.max_tokens_per_query, self.max_tokens_per_doc)
        if self.max_tokens_per_doc:  # it may be above the model's limit
            job.fields["truncate"] = self.truncate_prompt_tokens or -1
        return job, await job.score(await off_loop(_texts, queries, "query"), await off_loop(_texts, documents, name))


class ScoreBody(PairBase):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None


class RerankBody(PairBase):
    query: str | Content
    documents: Texts
    top_n: Count = 0
    return_documents: bool = True


class Envelope(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: dict[str, int]


class Item(TypedDict, total=False):
    index: int
    object: str
    embedding: list[float] | str
    data: list[float] | list[list[float]] | str
    label: str
    probs: list[float]
    num_classes: int
    score: float


class Items(Envelope):
    data: list[Item]


class Rank(TypedDict):
    index: int
    document: dict[str, str | None] | None
    relevance_score: float


class Ranking(Envelope):
    results: list[Rank]


async def embeddings(exchange: Exchange) -> ASGIApp:
    """A vector for each input."""
    body = await exchange.parse(EmbeddingBody)
    job = body.job(exchange, "embed", "embd-", "input")
    job.dimensions = body.dimensions
    return await off_loop(body.reply, job, await body.run(job), "embedding", "embedding")


async def pooling(exchange: Exchange) -> ASGIApp:
    """What any pooling task gives, for each input or each of its tokens."""
    body = await exchange.parse(PoolingBody)
    info = exchange.model.require_info()
    job, tasks = body.job(exchange, "pool", "pooling-", "input"), {task_name(task): task for task in info.tasks}
    if body.task and body.task not in tasks:
        raise InvalidRequest(f"must be one of this model's: {', '.join(tasks)}", "task")
    job.task = tasks.get(body.task or "")
    return await off_loop(body.reply, job, await body.run(job), "pooling", "data")


async def classify(exchange: Exchange) -> ASGIApp:
    body = await exchange.parse(InputBody)
    labels = exchange.model.require_info().labels
    job = body.job(exchange, "classify", "classify-", "input")
    rows = await body.run(job)

    def item(index: int, row: Values) -> Item:
        return Item(index=index, label=labels[int(row.argmax())], probs=row.tolist(), num_classes=len(row))

    return await large_json(lambda: body.envelope(job) | {"data": long_list(itertools.starmap(item, enumerate(rows)))})


async def by_task(exchange: Exchange) -> ASGIApp:
    task = task_name(exchange.model.require_info().tasks[0])
    handlers = {"embed": embeddings, "classify": classify} if exchange.json.get("task") in (None, task) else {}
    return await handlers.get(task, pooling)(exchange)


async def score(exchange: Exchange) -> ASGIApp:
    """How well each pair of texts matches: by a cross-encoder, or by the cosine of their embeddings."""
    body = await exchange.parse(ScoreBody)
    given = {name for pair in SCORE_KEYS for name in pair if getattr(body, name) is not None}
    first, second = next((pair for pair in SCORE_KEYS if given == set(pair)), ("", ""))
    if not first:
        raise InvalidRequest("Send one pair of keys: " + ", or ".join(f"`{a}` and `{b}`" for a, b in SCORE_KEYS))
    job, scores = await body.score(exchange, second, getattr(body, first), getattr(body, second))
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


def _texts(given: Texts, name: str) -> list[str]:
    items = giving_way(given if isinstance(given, list) else [given])
    return [item if isinstance(item, str) else Message(role="", content=item.content).text(name) for item in items]
