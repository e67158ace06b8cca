"""Text Embeddings Inference's routes, and Hugging Face's `inputs` bodies."""

import itertools
import statistics
from typing import Annotated, Any, Literal, NotRequired

import numpy as np
from pydantic import ConfigDict, Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import GenerationFailed, InvalidRequest, TokenloomError, TooLong
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body, Many, Positive, TokenId, is_one_prompt
from tokenloom_router.dialects.pooling.job import Input, Job, Values, best_first, large_json, long_array
from tokenloom_router.http.endpoint import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import ErrorFormat, Json
from tokenloom_router.prompts.capabilities import Capability, require
from tokenloom_router.prompts.pooling_input import max_characters

OneOrPair = Annotated[Many[str], Field(min_length=1, max_length=2)]


class NoParameters(Body):
    model_config = ConfigDict(extra="forbid")


class TeiBody(Body):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] = "Right"
    prompt_name: str | None = None
    parameters: NoParameters | None = None

    def job(self, exchange: Exchange, capability: Capability, name: str, **options: Any) -> Job:
        require(exchange.model.require_info(), capability)
        fields = {"truncate_side": self.truncation_direction.lower(), "truncate": self.truncate and -self.truncate}
        hint = "set `truncate` to true"
        return Job(
            exchange=exchange, name=name, truncate_hint=hint, prompt_name=self.prompt_name, fields=fields, **options
        )


class EmbedBody(TeiBody):
    inputs: str | Many[TokenId] | Many[str | Many[TokenId]]
    normalize: bool | None = None
    dimensions: Positive | None = None

    def items(self) -> list[Any]:
        return [self.inputs] if is_one_prompt(self.inputs) else list(self.inputs)


class PredictBody(TeiBody):
    inputs: str | Many[str] | Many[OneOrPair]
    raw_scores: bool = False


class RerankBody(TeiBody):
    query: str
    texts: Many[str]
    raw_scores: bool = False
    return_text: bool = False


class Sentences(Body):
    source_sentence: str
    sentences: Many[str]


class SimilarityBody(TeiBody):
    inputs: Sentences
    parameters: TeiBody | None = None  # type: ignore[assignment]


class EntityParameters(NoParameters):
    aggregation_strategy: Literal["none", "simple"] = "none"
    ignore_labels: Annotated[Many[str], Field(max_length=1000)] = ["O"]


class EntityBody(TeiBody):
    inputs: str | Many[str]
    parameters: EntityParameters = Field(default_factory=EntityParameters)


class Prediction(TypedDict):
    score: float
    label: str


class Rank(TypedDict):
    index: int
    text: NotRequired[str]
    score: float


class Entity(TypedDict):
    entity: NotRequired[str]
    entity_group: NotRequired[str]
    index: NotRequired[int]
    score: float
    word: str
    start: int
    end: int


class TeiError(TypedDict):
    error: str
    error_type: str


Predictions = list[Prediction] | list[list[Prediction]]
RootBody = EmbedBody | PredictBody | RerankBody | SimilarityBody | EntityBody
RootReply = list[list[float]] | list[float] | Predictions | list[Rank] | list[Entity] | list[list[Entity]]


async def root(exchange: Exchange) -> ASGIApp:
    exchange.errors = ERRORS
    if exchange.has("texts"):
        return await rerank(exchange)
    if isinstance(inputs := exchange.json.get("inputs"), dict):
        if inputs.get("text_pair") is None:
            return await similarity(exchange)
        exchange.json["inputs"] = [inputs.get("text"), inputs["text_pair"]]
        return await predict(exchange)
    task = exchange.model.require_info().tasks[0]
    return await (embed if task == pb.TASK_EMBED else predict if task == pb.TASK_CLASSIFY else _entities)(exchange)


async def embed(exchange: Exchange) -> ASGIApp:
    """A vector for each input."""
    body = await exchange.parse(EmbedBody)
    job = body.job(exchange, "embed", "inputs", activation=body.normalize is not False, dimensions=body.dimensions)
    vectors = await job.run(body.items())
    return await large_json(lambda: long_list(vectors))


async def embed_all(exchange: Exchange) -> ASGIApp:
    """A vector for each token of each input."""
    body = await exchange.parse(EmbedBody)
    options = {"task": pb.TASK_TOKEN_EMBED, "activation": bool(body.normalize), "dimensions": body.dimensions}
    matrices = await body.job(exchange, "embed", "inputs", **options).run(body.items())
    return await large_json(lambda: long_list(map(long_array, matrices)))


async def predict(exchange: Exchange) -> ASGIApp:
    """Each class's score, the best first."""
    body = await exchange.parse(PredictBody)
    labels = exchange.model.require_info().labels
    is_batch = not isinstance(body.inputs, str) and (not body.inputs or isinstance(body.inputs[0], list))
    given: Any = body.inputs if is_batch else [[body.inputs] if isinstance(body.inputs, str) else body.inputs]
    if any(len(item) > 2 for item in given):
        raise InvalidRequest('as a flat list is one pair of texts; send a batch as [["a"], ["b"], ["c"]]', "inputs")
    inputs: list[Input] = [item[0] if len(item) == 1 else (item[0], item[1]) for item in given]
    rows = await body.job(exchange, "classify", "inputs", activation=not body.raw_scores).run(inputs)

    def predictions(row: Values) -> list[Prediction]:
        scores = (row if body.raw_scores else _probabilities(exchange, row)).tolist()
        return [Prediction(score=scores[i], label=labels[i]) for i in best_first(scores)]

    return await large_json(lambda: long_list(map(predictions, rows)) if is_batch else predictions(rows[0]))


async def rerank(exchange: Exchange) -> ASGIApp:
    exchange.errors = ERRORS
    body = await exchange.parse(RerankBody)
    scores = await body.job(exchange, "score", "texts", activation=not body.raw_scores).score([body.query], body.texts)

    def rank(index: int) -> Rank:
        score = scores[index]
        if not body.raw_scores:
            score = float(_probabilities(exchange, np.array([score], np.float32))[0])
        if body.return_text:
            return Rank(index=index, score=score, text=body.texts[index])
        return Rank(index=index, score=score)

    return await large_json(lambda: long_list(map(rank, best_first(scores))))


async def similarity(exchange: Exchange) -> ASGIApp:
    """How well each of some sentences matches one."""
    body = await exchange.parse(SimilarityBody)
    body = body.model_copy(update=body.parameters.model_dump(exclude_unset=True) if body.parameters else {})
    job = body.job(exchange, "score", "inputs.sentences")
    job.prefers_prompts = False
    return Json(await job.score([body.inputs.source_sentence], body.inputs.sentences))


async def _entities(exchange: Exchange) -> ASGIApp:
    """As transformers' token classification pipeline gives them, but a group's `word` is cut from the text."""
    body = await exchange.parse(EntityBody)
    model = exchange.model
    texts, labels = [body.inputs] if isinstance(body.inputs, str) else body.inputs, list(model.require_info().labels)
    if body.truncation_direction.lower() == "left" or body.prompt_name:
        raise InvalidRequest(
            "cannot be used to find entities", "prompt_name" if body.prompt_name else "truncation_direction"
        )
    job = body.job(exchange, "pool", "inputs")
    matrices, ignored = await job.run(texts), set(body.parameters.ignore_labels)

    readable_characters = max_characters(model.require_info().limits.max_total_tokens)

    def entities(index: int) -> list[Entity]:
        ids = job.choices[index].prompt_ids
        best_labels = matrices[index].argmax(1).tolist()
        best_scores = matrices[index].max(1).tolist()
        spans = model.tokenizer.each_span(texts[index][:readable_characters], True)
        found = [
            Entity(
                entity=labels[best_labels[i]],
                score=best_scores[i],
                index=i,
                word=model.tokenizer.spelling(id_),
                start=start,
                end=end,
            )
            for i, (id_, start, end) in enumerate(itertools.islice(spans, len(ids)))
            if start < end and id_ == ids[i]
        ]
        found = _grouped(found, texts[index]) if body.parameters.aggregation_strategy == "simple" else found
        return [entity for entity in found if entity.get("entity", entity.get("entity_group")) not in ignored]

    return await large_json(
        lambda: entities(0) if isinstance(body.inputs, str) else long_list(map(entities, range(len(texts))))
    )


def _grouped(tokens: list[Entity], text: str) -> list[Entity]:
    """A run of tokens of one kind is one entity, until a `B-` begins another."""
    runs: list[tuple[str, list[Entity]]] = []
    for token in tokens:
        kind = token["entity"].removeprefix("B-").removeprefix("I-")
        if not runs or runs[-1][0] != kind or token["entity"].startswith("B-"):
            runs.append((kind, []))
        runs[-1][1].append(token)
    groups = []
    for kind, members in runs:
        start, end, score = members[0]["start"], members[-1]["end"], statistics.fmean(m["score"] for m in members)
        groups.append(Entity(entity_group=kind, score=score, word=text[start:end], start=start, end=end))
    return groups


def _probabilities(exchange: Exchange, scores: Values) -> Values:
    """TEI's scores lie between 0 and 1, also where the checkpoint asks for logits."""
    recipe = exchange.model.pooling_config()
    if recipe.task == "embed" or recipe.activation_fn != "identity":
        return scores
    return np.exp(scores - (np.logaddexp(0, scores) if len(scores) == 1 else np.logaddexp.reduce(scores)))


def _error_body(error: TokenloomError, status: int) -> TeiError:
    kinds = {424: "Backend", 429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Backend"}
    return TeiError(error=str(error), error_type=kinds.get(status, "Validation"))


ERRORS = ErrorFormat(_error_body, {InvalidRequest: 422, TooLong: 413, GenerationFailed: 424}, TeiError)
