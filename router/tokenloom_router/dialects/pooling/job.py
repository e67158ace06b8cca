"""What the pooling dialects share: running a list of inputs, and scoring pairs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rules import check_token_ids
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.http.endpoint import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import Json
from tokenloom_router.prompts.capabilities import require
from tokenloom_router.prompts.pooling_input import max_characters
from tokenloom_router.request import Pooling, Request
from tokenloom_router.serving.choice import Choice
from tokenloom_router.workers import giving_way, off_loop

Input = str | list[int] | tuple[str, str]
Values = NDArray[np.float32]

QUERY_PROMPTS = ("query",)
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
MAX_REPEATED_TOKENS = 2**24  # a query's, over all its documents
LANGCHAIN_WARNING = (
    "LangChain's OpenAIEmbeddings sends OpenAI's token ids by default, which give wrong vectors here: "
    "set check_embedding_ctx_length=False, so that it sends text"
)


@dataclass(kw_only=True)
class Job:
    """A body's inputs, and what they have in common."""

    exchange: Exchange
    name: str  # of the field that has the inputs
    truncate_hint: str  # how the dialect asks for truncation, if it can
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
            self.prompt_name = next(filter(self.exchange.model.pooling_config().prompts.get, names), None)

    async def run(self, inputs: Sequence[Input]) -> list[Values]:
        """For each input a vector, or for the per-token tasks a matrix."""
        return await self._submit(await off_loop(self._requests, inputs))

    async def score(self, queries: Sequence[str], documents: Sequence[str]) -> list[float]:
        """One query is paired with every document, and several each with their own."""
        info = self.exchange.model.require_info()
        require(info, "score")
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest("must have one item for each query, or there must be one query", self.name)
        if info.tasks[0] == pb.TASK_CLASSIFY:
            if len(queries) == 1:
                await off_loop(self._check_repeats, queries[0], len(documents))
            pairs = list(zip(itertools.cycle(queries), documents))
            return [float(row[0]) for row in await self.run(pairs)]

        query_limit, document_limit = self.text_limits
        first = replace(self, name="query", activation=True, text_limits=(query_limit, 0))
        second = replace(self, activation=True, text_limits=(document_limit, 0))
        first.prefer_prompts(QUERY_PROMPTS)
        second.prefer_prompts(DOCUMENT_PROMPTS)
        vectors = await self._submit(await off_loop(lambda: second._requests(documents) + first._requests(queries)))
        return await off_loop(_cosines, vectors[len(documents) :], vectors[: len(documents)])

    def _check_repeats(self, query: str, num_documents: int) -> None:
        """A cross-encoder reads the query again with each document."""
        model = self.exchange.model
        model.check_count(num_documents, self.name)
        most = model.max_input_tokens()
        if most * num_documents <= MAX_REPEATED_TOKENS:
            return
        ids = model.tokenizer.encode_end(query[: max_characters(most)], most, False)
        count = min(len(ids), self.text_limits[0] or most, most) * num_documents
        if count > MAX_REPEATED_TOKENS:
            problem = f"times the query's tokens makes {count}; the limit is {MAX_REPEATED_TOKENS}"
            raise InvalidRequest(problem, self.name)

    def _remedy(self) -> str:
        """Some clients cannot send the dialect's own field, so the flag is named too."""
        remedies = [self.truncate_hint] if self.truncate_hint else []
        if not self.exchange.model.options.auto_truncate:
            remedies.append("start the server with --auto-truncate")
        return ", or ".join(remedies)

    def _check_ids(self, ids: list[int], name: str) -> None:
        """Only as many as could fit. The rest are checked if a cut keeps them."""
        info = self.exchange.model.require_info()
        try:
            check_token_ids(name, ids[: info.limits.max_total_tokens], info.vocab_size)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error.problem}. {LANGCHAIN_WARNING}", name) from None

    def _requests(self, inputs: Sequence[Input]) -> list[Request]:
        model = self.exchange.model
        recipe, name = model.pooling_config(), self.prompt_name or model.pooling_config().default_prompt_name
        model.check_count(len(inputs), self.name)
        if not inputs:
            raise InvalidRequest("must not be empty", self.name)
        if name and name not in recipe.prompts:
            raise InvalidRequest(f"must be one of the model's prompts: {list(recipe.prompts)}", "prompt_name")
        if self.prompt_name and isinstance(inputs[0], list):
            raise InvalidRequest("cannot be used with token ids", "prompt_name")
        if self.dimensions and recipe.matryoshka_dimensions and self.dimensions not in recipe.matryoshka_dimensions:
            raise InvalidRequest(f"must be one of the model's: {recipe.matryoshka_dimensions}", "dimensions")
        task = self.task = self.task or model.require_info().tasks[0]
        how = Pooling(
            asked=pb.Pooling(task=task, activation=self.activation, dimensions=self.dimensions),  # type: ignore[arg-type]
            instruction=recipe.prompts.get(name or "") or "",
            skips_instruction=task == pb.TASK_EMBED and not recipe.include_prompt,
            is_lowered=recipe.do_lower_case,
            text_limits=self.text_limits,
            remedy=self._remedy(),
        )
        fields: dict[str, Any] = {"truncate_side": "right", "truncate": -1 if model.options.auto_truncate else None}
        fields |= {name: value for name, value in self.fields.items() if value is not None}
        requests = []
        for index, item in enumerate(giving_way(inputs)):
            item_name = f"{self.name}.{index}" if len(inputs) > 1 else self.name
            if isinstance(item, list):
                self._check_ids(item, item_name)
            request = Request(
                prompt=item[0] if isinstance(item, tuple) else item,
                pooling=replace(how, second_text=item[1]) if isinstance(item, tuple) else how,
                names={"prompt": item_name, "truncate": "truncate_prompt_tokens"},
                **fields,
            )
            requests.append(request)
        return requests

    async def _submit(self, requests: list[Request]) -> list[Values]:
        self.choices = await (await self.exchange.submit(requests)).finished()
        vectors = [np.frombuffer(choice.pooled, np.float32) for choice in self.choices]
        if self.task in (pb.TASK_TOKEN_EMBED, pb.TASK_TOKEN_CLASSIFY):
            return [values.reshape(len(c.prompt_ids), -1) for values, c in zip(vectors, self.choices, strict=True)]
        return vectors


def _cosines(queries: list[Values], documents: list[Values]) -> list[float]:
    """The vectors have length 1. There is one query, or one for each document."""
    pairs = giving_way(zip(itertools.cycle(queries), documents))
    return [float(np.float32((document.astype(np.float64) * query).sum())) for query, document in pairs]


def long_array(values: Values) -> Any:
    """Stands for a vector or a matrix in a reply. A matrix is written a few rows at a time."""
    return values if values.ndim == 1 else long_list(values)


def best_first(scores: Sequence[float]) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])


async def large_json(render: Callable[[], object]) -> Json:
    return await off_loop(lambda: Json(render()))
