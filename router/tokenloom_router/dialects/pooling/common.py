"""What the pooling dialects share: running a list of inputs, and scoring pairs."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.abilities import require
from tokenloom_router.choice import Choice
from tokenloom_router.endpoint import Exchange
from tokenloom_router.pooling_input import Pooling
from tokenloom_router.replies import Json
from tokenloom_router.request import Request, check_count

Input = str | list[int] | tuple[str, str]
Values = NDArray[np.float32]

QUERY_PROMPTS = ("query",)
DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclass(kw_only=True)
class Job:
    """A body's inputs, and what they have in common."""

    exchange: Exchange
    name: str  # of the field that has the inputs
    truncate_hint: str
    task: pb.Task | None = None  # by default the model's own
    activation: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    prefers_prompts: bool = True  # whether a query and a document get the model's prompts for those
    text_limits: tuple[int, int] = (0, 0)
    fields: dict[str, Any] = field(default_factory=dict)  # of `Request`
    choices: list[Choice] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        return sum(len(choice.prompt_ids) for choice in self.choices)

    def prefer_prompts(self, names: Sequence[str]) -> None:
        """Use the first of these that the model has, unless the caller named one."""
        if self.prefers_prompts and not self.prompt_name:
            self.prompt_name = next(filter(self.exchange.model.recipe.prompts.get, names), None)

    async def run(self, inputs: Sequence[Input]) -> list[Values]:
        """For each input a vector, or for the per-token tasks a matrix."""
        return await self._submit(await asyncio.to_thread(self._requests, inputs))

    async def score(self, queries: Sequence[str], documents: Sequence[str]) -> list[float]:
        """One query is paired with every document, and several each with their own."""
        info = self.exchange.model.fleet.info
        require(info, "score")
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest("must have one item for each query, or there must be one query", self.name)
        if info.tasks[0] == pb.TASK_CLASSIFY:
            if len(queries) == 1 and len(queries[0]) * len(documents) > 4 * self.exchange.model.settings.payload_limit:
                raise InvalidRequest("times the query's length is over four times the payload limit", self.name)
            pairs = [(queries[i % len(queries)], document) for i, document in enumerate(documents)]
            return [float(row[0]) for row in await self.run(pairs)]

        query_limit, document_limit = self.text_limits
        first = replace(self, name="query", activation=True, text_limits=(query_limit, 0))
        second = replace(self, activation=True, text_limits=(document_limit, 0))
        first.prefer_prompts(QUERY_PROMPTS)
        second.prefer_prompts(DOCUMENT_PROMPTS)
        vectors = await self._submit(
            await asyncio.to_thread(lambda: second._requests(documents) + first._requests(queries))
        )
        products = np.array(vectors[: len(documents)], np.float64) * vectors[len(documents) :]
        return list(map(float, products.sum(1).astype(np.float32)))

    def _requests(self, inputs: Sequence[Input]) -> list[Request]:
        model = self.exchange.model
        recipe, name = model.recipe, self.prompt_name or model.recipe.default_prompt_name
        check_count(len(inputs), model.settings, self.name)
        if not inputs:
            raise InvalidRequest("must not be empty", self.name)
        if name and name not in recipe.prompts:
            raise InvalidRequest(f"must be one of the model's prompts: {list(recipe.prompts)}", "prompt_name")
        if self.prompt_name and isinstance(inputs[0], list):
            raise InvalidRequest("cannot be used with token ids", "prompt_name")
        if self.dimensions and recipe.matryoshka_dimensions and self.dimensions not in recipe.matryoshka_dimensions:
            raise InvalidRequest(f"must be one of the model's: {recipe.matryoshka_dimensions}", "dimensions")
        task = self.task = self.task or model.fleet.info.tasks[0]
        how = Pooling(
            asked=pb.Pooling(task=task, activation=self.activation, dimensions=self.dimensions),  # type: ignore[arg-type]
            instruction=recipe.prompts.get(name or "") or "",
            skips_instruction=task == pb.TASK_EMBED and not recipe.include_prompt,
            is_lowered=recipe.do_lower_case,
            text_limits=self.text_limits,
            truncate_hint=self.truncate_hint,
        )
        fields: dict[str, Any] = {"truncate_side": "right", "truncate": -1 if model.settings.auto_truncate else None}
        fields |= {name: value for name, value in self.fields.items() if value is not None}
        return [
            Request(
                prompt=item[0] if isinstance(item, tuple) else item,
                pooling=replace(how, second_text=item[1]) if isinstance(item, tuple) else how,
                names={"prompt": self.name + f".{i}" * (len(inputs) > 1), "truncate": "truncate_prompt_tokens"},
                **fields,
            )
            for i, item in enumerate(inputs)
        ]

    async def _submit(self, requests: list[Request]) -> list[Values]:
        self.choices = await (await self.exchange.submit(requests)).finished()
        vectors = [np.frombuffer(choice.pooled, np.float32) for choice in self.choices]
        if self.task in (pb.TASK_TOKEN_EMBED, pb.TASK_TOKEN_CLASSIFY):
            return [values.reshape(len(c.prompt_ids), -1) for values, c in zip(vectors, self.choices, strict=True)]
        return vectors


def best_first(scores: Sequence[float]) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])


async def large_json(render: Callable[[], object]) -> Json:
    return await asyncio.to_thread(lambda: Json(render()))
