"""Finds entities with a token classifier, as transformers' pipeline does, but a group's `word` is cut from the text."""

import itertools
import statistics
from typing import Annotated, Literal, NotRequired

from pydantic import Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import Many
from tokenloom_router.dialects.pooling.job import Values, large_json
from tokenloom_router.dialects.pooling.tei_body import NoParameters, TeiBody
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.prompts.pooling_input import max_characters
from tokenloom_router.serving.choice import Choice
from tokenloom_text.tokenizer import Tokenizer


class EntityParameters(NoParameters):
    aggregation_strategy: Literal["none", "simple"] = "none"
    ignore_labels: Annotated[Many[str], Field(max_length=1000)] = ["O"]


class EntityBody(TeiBody):
    inputs: str | Many[str]
    parameters: EntityParameters = Field(default_factory=EntityParameters)


class Entity(TypedDict):
    entity: NotRequired[str]
    entity_group: NotRequired[str]
    index: NotRequired[int]
    score: float
    word: str
    start: int
    end: int


async def find_entities(exchange: Exchange) -> ASGIApp:
    body = await exchange.parse(EntityBody)
    model = exchange.model
    info = model.require_info()
    if body.prompt_name or body.cuts_left:
        field = "prompt_name" if body.prompt_name else "truncation_direction"
        raise InvalidRequest("cannot be used to find entities", field)
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    job = body.job(exchange, "pool", "inputs")
    matrices = await job.run(texts)
    labels = list(info.labels)
    ignored = set(body.parameters.ignore_labels)
    num_readable = max_characters(info.limits.max_total_tokens)

    def entities(index: int) -> list[Entity]:
        text = texts[index]
        found = _labelled_tokens(text[:num_readable], job.choices[index], matrices[index], labels, model.tokenizer)
        if body.parameters.aggregation_strategy == "simple":
            return [group for group in _grouped(found, text) if group["entity_group"] not in ignored]
        return [token for token in found if token["entity"] not in ignored]

    if isinstance(body.inputs, str):
        return await large_json(lambda: entities(0))
    return await large_json(lambda: long_list(map(entities, range(len(texts)))))


def _labelled_tokens(
    text: str, choice: Choice, scores: Values, labels: list[str], tokenizer: Tokenizer
) -> list[Entity]:
    """Returns each token of the text with its best label. Special tokens, which have no text, are left out."""
    ids = choice.prompt_ids
    best_labels = scores.argmax(1).tolist()
    best_scores = scores.max(1).tolist()
    spans = itertools.islice(tokenizer.each_span(text, True), len(ids))
    return [
        Entity(
            entity=labels[best_labels[index]],
            score=best_scores[index],
            index=index,
            word=tokenizer.spelling(id_),
            start=start,
            end=end,
        )
        for index, (id_, start, end) in enumerate(spans)
        if start < end and id_ == ids[index]  # after a cut, the input's last token is a special one
    ]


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
        start = members[0]["start"]
        end = members[-1]["end"]
        score = statistics.fmean(member["score"] for member in members)
        groups.append(Entity(entity_group=kind, score=score, word=text[start:end], start=start, end=end))
    return groups
