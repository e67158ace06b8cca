"""Text Embeddings Inference's routes, and Hugging Face's `inputs` bodies."""

from typing import Annotated, Any, NotRequired

import numpy as np
from pydantic import Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import GenerationFailed, InvalidRequest, TokenloomError, TooLong
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import Many, Positive, TokenId, is_one_prompt
from tokenloom_router.dialects.pooling.job import Input, Values, best_first, large_json, long_array
from tokenloom_router.dialects.pooling.tei_body import TeiBody
from tokenloom_router.dialects.pooling.tei_entities import Entity, EntityBody, find_entities
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import ErrorFormat, Json
from tokenloom_router.serving.served_model import ServedModel

_ERROR_TYPES = {424: "Backend", 429: "Overloaded", 500: "Backend", 503: "Unhealthy", 504: "Backend"}

OneOrPair = Annotated[Many[str], Field(min_length=1, max_length=2)]


class EmbedBody(TeiBody):
    inputs: str | Many[TokenId] | Many[str | Many[TokenId]]
    normalize: bool | None = None
    dimensions: Positive | None = None

    def items(self) -> list[Any]:
        return [self.inputs] if is_one_prompt(self.inputs) else list(self.inputs)


class PredictBody(TeiBody):
    inputs: str | Many[str] | Many[OneOrPair]
    raw_scores: bool = False

    @property
    def is_batch(self) -> bool:
        """A flat list is one input, a text or a pair, and only a list of lists is a batch."""
        return isinstance(self.inputs, list) and (not self.inputs or isinstance(self.inputs[0], list))

    def items(self) -> list[Input]:
        if isinstance(self.inputs, str):
            return [self.inputs]
        batch: list[Any] = self.inputs if self.is_batch else [self.inputs]
        if any(len(texts) > 2 for texts in batch):
            raise InvalidRequest('as a flat list is one pair of texts; send a batch as [["a"], ["b"], ["c"]]', "inputs")
        return [texts[0] if len(texts) == 1 else (texts[0], texts[1]) for texts in batch]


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


class Prediction(TypedDict):
    score: float
    label: str


class Rank(TypedDict):
    index: int
    text: NotRequired[str]
    score: float


class TeiError(TypedDict):
    error: str
    error_type: str


Predictions = list[Prediction] | list[list[Prediction]]
RootBody = EmbedBody | PredictBody | RerankBody | SimilarityBody | EntityBody
RootReply = list[list[float]] | list[float] | Predictions | list[Rank] | list[Entity] | list[list[Entity]]


async def root(exchange: Exchange) -> ASGIApp:
    """Answers on `/`, as the body's shape or else the model's task suggests."""
    exchange.errors = ERRORS
    if exchange.has("texts"):
        return await rerank(exchange)
    inputs = exchange.json.get("inputs")
    if isinstance(inputs, dict):
        if inputs.get("text_pair") is None:
            return await similarity(exchange)
        exchange.json["inputs"] = [inputs.get("text"), inputs["text_pair"]]
        return await predict(exchange)
    task = exchange.model.require_info().tasks[0]
    if task == pb.TASK_EMBED:
        return await embed(exchange)
    if task == pb.TASK_CLASSIFY:
        return await predict(exchange)
    return await find_entities(exchange)


async def embed(exchange: Exchange) -> ASGIApp:
    """A vector for each input."""
    body = await exchange.parse(EmbedBody)
    job = body.job(exchange, "embed", "inputs")
    job.activation = body.normalize is not False
    job.dimensions = body.dimensions
    vectors = await job.run(body.items())
    return await large_json(lambda: long_list(vectors))


async def embed_all(exchange: Exchange) -> ASGIApp:
    """A vector for each token of each input."""
    body = await exchange.parse(EmbedBody)
    job = body.job(exchange, "embed", "inputs")
    job.task = pb.TASK_TOKEN_EMBED
    job.activation = body.normalize is True
    job.dimensions = body.dimensions
    matrices = await job.run(body.items())
    return await large_json(lambda: long_list(map(long_array, matrices)))


async def predict(exchange: Exchange) -> ASGIApp:
    """Each class's score, the best first."""
    body = await exchange.parse(PredictBody)
    labels = exchange.model.require_info().labels
    inputs = body.items()
    job = body.job(exchange, "classify", "inputs")
    job.activation = not body.raw_scores
    rows = await job.run(inputs)

    def predictions(row: Values) -> list[Prediction]:
        scores = (row if body.raw_scores else _probabilities(exchange.model, row)).tolist()
        return [Prediction(score=scores[index], label=labels[index]) for index in best_first(scores)]

    return await large_json(lambda: long_list(map(predictions, rows)) if body.is_batch else predictions(rows[0]))


async def rerank(exchange: Exchange) -> ASGIApp:
    exchange.errors = ERRORS
    body = await exchange.parse(RerankBody)
    job = body.job(exchange, "score", "texts")
    job.activation = not body.raw_scores
    scores = await job.score([body.query], body.texts)

    def ranked(index: int) -> Rank:
        score = scores[index]
        if not body.raw_scores:
            score = float(_probabilities(exchange.model, np.array([score], np.float32))[0])
        if body.return_text:
            return Rank(index=index, score=score, text=body.texts[index])
        return Rank(index=index, score=score)

    return await large_json(lambda: long_list(map(ranked, best_first(scores))))


async def similarity(exchange: Exchange) -> ASGIApp:
    """How well each of some sentences matches one."""
    body = await exchange.parse(SimilarityBody)
    if body.parameters:  # here the common fields may be given within them
        body = body.model_copy(update=body.parameters.model_dump(exclude_unset=True))
    job = body.job(exchange, "score", "inputs.sentences")
    job.prefers_prompts = False
    return Json(await job.score([body.inputs.source_sentence], body.inputs.sentences))


def _probabilities(model: ServedModel, scores: Values) -> Values:
    """TEI's scores lie between 0 and 1, also where the checkpoint asks for logits."""
    config = model.pooling_config()
    if config.task == "embed" or config.activation_fn != "identity":
        return scores
    # This is the sigmoid of one logit, or the softmax of several.
    log_total = np.logaddexp(0, scores) if len(scores) == 1 else np.logaddexp.reduce(scores)
    probabilities: Values = np.exp(scores - log_total)
    return probabilities


def _render_error(error: TokenloomError, status: int) -> TeiError:
    return TeiError(error=str(error), error_type=_ERROR_TYPES.get(status, "Validation"))


ERRORS = ErrorFormat(
    _render_error, statuses={InvalidRequest: 422, TooLong: 413, GenerationFailed: 424}, schema=TeiError
)
