"""What the pooling APIs share: running a list of inputs, and scoring pairs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rules import check_token_ids
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.submitting import submit
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.long_json import long_list
from tokenloom_router.http.replies import Json
from tokenloom_router.prompts.capabilities import require
from tokenloom_router.prompts.pooling_input import Side, max_characters
from tokenloom_router.request import Pooling, Request, Tag
from tokenloom_router.serving.choice import Choice
from tokenloom_router.workers import giving_way, off_loop

Input = str | list[int] | tuple[str, str]  # a text, token ids, or a pair of texts
Values = NDArray[np.float32]

# The names that sentence-transformers models give to their prompts.
QUERY_PROMPTS = ("query",)
DOCUMENT_PROMPTS = ("document", "passage", "corpus")

MAX_REPEATED_TOKENS = 2**24  # a query's, over all its documents
LANGCHAIN_WARNING = (
    "LangChain's OpenAIEmbeddings sends OpenAI's token ids by default, which give wrong vectors here: "
    "set check_embedding_ctx_length=False, so that it sends text"
)


@dataclass(kw_only=True)
class PoolingJob:
    """How to pool the inputs of one body. A handler sets the options, and then calls `run` or `score` once."""

    exchange: Exchange
    input_field: str  # the body's name for its inputs, for errors
    truncate_hint: str  # how the API asks for truncation, if it can

    task: pb.Task | None = None  # by default the model's own
    activation: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    prefers_prompts: bool = True  # whether a query and a document get the model's prompts for those
    text_limits: tuple[int, int] = (0, 0)  # as in `Pooling`

    truncate: int | None = None  # as in `Request`, but 0 means never, and None as --auto-truncate says
    truncate_side: Side = "right"
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str = ""
    tag: Tag | None = None  # by default each input has its own

    choices: list[Choice] = field(default_factory=list)  # one for each input, once it has run

    @property
    def num_tokens(self) -> int:
        return sum(len(choice.prompt_ids) for choice in self.choices)

    def prefer_prompts(self, names: Sequence[str]) -> None:
        """Uses the first of these prompts that the model has, unless the caller named one."""
        if self.prefers_prompts and not self.prompt_name:
            prompts = self.exchange.model.pooling_config().prompts
            self.prompt_name = next((name for name in names if prompts.get(name)), None)

    async def run(self, inputs: Sequence[Input]) -> list[Values]:
        """Returns a vector for each input, or for the per-token tasks a matrix."""
        return await self._submit(await off_loop(self._requests, inputs))

    async def score(self, queries: Sequence[str], documents: Sequence[str]) -> list[float]:
        """Returns a score for each document. One query is paired with all of them, and several each with their own."""
        info = self.exchange.model.require_info()
        require(info, "score")
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest("must have one item for each query, or there must be one query", self.input_field)
        if info.tasks[0] == pb.TASK_CLASSIFY:
            return await self._score_by_cross_encoder(queries, documents)
        return await self._score_by_cosine(queries, documents)

    async def _score_by_cross_encoder(self, queries: Sequence[str], documents: Sequence[str]) -> list[float]:
        if len(queries) == 1:
            await off_loop(self._check_repeats, queries[0], len(documents))
        rows = await self.run(list(zip(itertools.cycle(queries), documents)))
        return [float(row[0]) for row in rows]

    async def _score_by_cosine(self, queries: Sequence[str], documents: Sequence[str]) -> list[float]:
        query_limit, document_limit = self.text_limits
        for_queries = replace(self, input_field="query", activation=True, text_limits=(query_limit, 0))
        for_queries.prefer_prompts(QUERY_PROMPTS)
        for_documents = replace(self, activation=True, text_limits=(document_limit, 0))
        for_documents.prefer_prompts(DOCUMENT_PROMPTS)
        requests = await off_loop(lambda: for_documents._requests(documents) + for_queries._requests(queries))
        vectors = await self._submit(requests)
        return await off_loop(_cosines, queries=vectors[len(documents) :], documents=vectors[: len(documents)])

    def _check_repeats(self, query: str, num_documents: int) -> None:
        """A cross-encoder reads the query again with each document."""
        model = self.exchange.model
        model.check_count(num_documents, self.input_field)
        limit = model.max_input_tokens()
        if limit * num_documents <= MAX_REPEATED_TOKENS:
            return
        ids = model.tokenizer.encode_end(query[: max_characters(limit)], limit, False)
        query_limit, _ = self.text_limits
        num_repeated = min(len(ids), query_limit or limit, limit) * num_documents
        if num_repeated > MAX_REPEATED_TOKENS:
            problem = f"times the query's tokens makes {num_repeated}; the limit is {MAX_REPEATED_TOKENS}"
            raise InvalidRequest(problem, self.input_field)

    def _requests(self, inputs: Sequence[Input]) -> list[Request]:
        self._check(inputs)
        pooling = self._pooling()
        truncate = self.truncate
        if truncate is None and self.exchange.model.options.auto_truncate:
            truncate = -1
        requests = []
        for index, item in enumerate(giving_way(inputs)):
            item_field = f"{self.input_field}.{index}" if len(inputs) > 1 else self.input_field
            if isinstance(item, list):
                self._check_ids(item, item_field)
            request = Request(
                prompt=item[0] if isinstance(item, tuple) else item,
                pooling=replace(pooling, second_text=item[1]) if isinstance(item, tuple) else pooling,
                names={"prompt": item_field, "truncate": "truncate_prompt_tokens"},
                truncate=truncate,
                truncate_side=self.truncate_side,
                add_special_tokens=self.add_special_tokens,
                priority=self.priority,
                cache_salt=self.cache_salt,
                tag=self.tag or Tag(),
            )
            requests.append(request)
        return requests

    def _check(self, inputs: Sequence[Input]) -> None:
        model = self.exchange.model
        config = model.pooling_config()
        model.check_count(len(inputs), self.input_field)
        if not inputs:
            raise InvalidRequest("must not be empty", self.input_field)
        prompt_name = self.prompt_name or config.default_prompt_name
        if prompt_name and prompt_name not in config.prompts:
            raise InvalidRequest(f"must be one of the model's prompts: {list(config.prompts)}", "prompt_name")
        if self.prompt_name and isinstance(inputs[0], list):
            raise InvalidRequest("cannot be used with token ids", "prompt_name")
        if self.dimensions and config.matryoshka_dimensions and self.dimensions not in config.matryoshka_dimensions:
            raise InvalidRequest(f"must be one of the model's: {config.matryoshka_dimensions}", "dimensions")

    def _check_ids(self, ids: list[int], item_field: str) -> None:
        """Checks only as many as could fit. The rest are checked if a cut keeps them."""
        info = self.exchange.model.require_info()
        try:
            check_token_ids(item_field, ids[: info.limits.max_total_tokens], info.vocab_size)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error.problem}. {LANGCHAIN_WARNING}", item_field) from None

    def _pooling(self) -> Pooling:
        model = self.exchange.model
        config = model.pooling_config()
        task = self.task or model.require_info().tasks[0]
        prompt_name = self.prompt_name or config.default_prompt_name or ""
        return Pooling(
            asked=pb.Pooling(task=task, activation=self.activation, dimensions=self.dimensions),  # type: ignore[arg-type]
            instruction=config.prompts.get(prompt_name) or "",
            skips_instruction=task == pb.TASK_EMBED and not config.include_prompt,
            is_lowered=config.do_lower_case,
            text_limits=self.text_limits,
            remedy=self._remedy(),
        )

    def _remedy(self) -> str:
        """Says how to have a long input cut. Some clients cannot send the API's own field, so the flag is named too."""
        remedies = [self.truncate_hint] if self.truncate_hint else []
        if not self.exchange.model.options.auto_truncate:
            remedies.append("start the server with --auto-truncate")
        return ", or ".join(remedies)

    async def _submit(self, requests: list[Request]) -> list[Values]:
        submission = await submit(self.exchange, requests)
        self.choices = await submission.finished()
        return [_pooled_values(choice) for choice in self.choices]


def _pooled_values(choice: Choice) -> Values:
    assert choice.request.pooling
    values = np.frombuffer(choice.pooled, np.float32)
    if choice.request.pooling.asked.task in (pb.TASK_TOKEN_EMBED, pb.TASK_TOKEN_CLASSIFY):
        return values.reshape(len(choice.prompt_ids), -1)
    return values


def _cosines(queries: list[Values], documents: list[Values]) -> list[float]:
    """The vectors have length 1. There is one query, or one for each document."""
    pairs = giving_way(zip(itertools.cycle(queries), documents))
    return [float(np.float32((document.astype(np.float64) * query).sum())) for query, document in pairs]


def long_array(values: Values) -> Any:
    """Stands for a vector or a matrix in a reply. A matrix is written a few rows at a time."""
    return values if values.ndim == 1 else long_list(values)


def best_first(scores: Sequence[float]) -> list[int]:
    """Returns the indices of the scores, from the highest down. Ties keep their order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])


async def large_json(render: Callable[[], object]) -> Json:
    """Makes a reply and writes it, both off the event loop."""
    return await off_loop(lambda: Json(render()))
