"""TGI's shard service, as one more direct caller. A batch is only a name for some requests; the planner makes steps."""

import asyncio
import contextlib
import math
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import TypeVar

from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.tgi import generate_pb2 as tgi
from tokenloom_proto.tgi import generate_pb2_grpc
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.callers import caller_of
from tokenloom_shard.rpc.generation import TextGenerator
from tokenloom_shard.rpc.statuses import Context, with_statuses
from tokenloom_shard.rpc.streams import Streams, check_num_entries
from tokenloom_shard.rpc.tgi_batches import BatchEntry, Batches
from tokenloom_shard.rpc.tgi_requests import FIELD_NAMES, translate
from tokenloom_shard.scheduler.pages import pages_for
from tokenloom_shard.settings import GrpcSettings

StepResponse = TypeVar("StepResponse", tgi.PrefillResponse, tgi.DecodeResponse)

AHEAD_TOKENS = 4  # so that the model computes while the client makes its next call
MAX_UINT32 = 2**32 - 1
_REASONS = {pb.FINISH_REASON_LENGTH: tgi.FINISH_REASON_LENGTH, pb.FINISH_REASON_EOS: tgi.FINISH_REASON_EOS_TOKEN}


class TgiService(generate_pb2_grpc.TextGenerationServiceServicer):
    """Answers one TGI client for each key. A client that has started anew finds its old batches, and can clear them."""

    def __init__(
        self, streams: Streams, generator: TextGenerator, info: pb.InfoResponse, settings: GrpcSettings, address: str
    ) -> None:
        self._streams = streams
        self._generator = generator
        self._info = info
        self._settings = settings
        host, _, port = address.rpartition(":")
        self._address = f"{socket.gethostname()}:{port}" if host in ("0.0.0.0", "[::]") else address
        self._batches = defaultdict[str, Batches](Batches)  # by the key's name

    async def Health(self, request: tgi.HealthRequest, context: Context) -> tgi.HealthResponse:
        return tgi.HealthResponse()

    async def ServiceDiscovery(
        self, request: tgi.ServiceDiscoveryRequest, context: Context
    ) -> tgi.ServiceDiscoveryResponse:
        return tgi.ServiceDiscoveryResponse(urls=[self._address])

    async def Info(self, request: tgi.InfoRequest, context: Context) -> tgi.InfoResponse:
        return tgi.InfoResponse(
            dtype=f"torch.{self._info.dtype}",
            device_type=self._info.device,
            attention_impl="paged",
            block_size=PAGE_SIZE,
        )

    @with_statuses
    async def Warmup(self, request: tgi.WarmupRequest, context: Context) -> tgi.WarmupResponse:
        limits = self._streams.limits(is_direct=True)
        total = request.max_total_tokens or limits.max_total_tokens
        most_input = min(limits.max_input_tokens, total - 1)
        for name, limit in (("max_total_tokens", limits.max_total_tokens), ("max_input_tokens", most_input)):
            if getattr(request, name) > limit:
                raise InvalidRequest(f"must be at most {limit}, got {getattr(request, name)}", name)
        # TGI's router counts only tokens, so what the sequences' recurrent states will take is kept from it.
        for_states = min(limits.max_batch_size * limits.state_pages, limits.num_pages // 2)
        token_pages = max(limits.num_pages - for_states, pages_for(total))
        return tgi.WarmupResponse(
            max_supported_total_tokens=min(token_pages * PAGE_SIZE, MAX_UINT32),
            max_input_tokens=request.max_input_tokens or most_input,
            max_total_tokens=total,
        )

    async def ClearCache(self, request: tgi.ClearCacheRequest, context: Context) -> tgi.ClearCacheResponse:
        batches = self._batches_of(context)
        async with batches.lock:
            batch_ids = [request.id] if request.HasField("id") else list(batches.by_id)
            for batch_id in batch_ids:
                self._close(batches.by_id.pop(batch_id, []))
        return tgi.ClearCacheResponse()

    @with_statuses
    async def FilterBatch(self, request: tgi.FilterBatchRequest, context: Context) -> tgi.FilterBatchResponse:
        check_num_entries(request.request_ids, "request_ids")
        batches = self._batches_of(context)
        async with batches.lock:
            entries = {entry.id: entry for entry in batches.find(request.batch_id)}
            kept = set(request.request_ids)
            if not kept or not kept <= entries.keys():
                raise InvalidRequest("must name one or more of the batch's requests", "request_ids")
            batches.by_id[request.batch_id] = [entries.pop(id_) for id_ in dict.fromkeys(request.request_ids)]
            self._close(entries.values())
            return tgi.FilterBatchResponse(batch=batches.describe(request.batch_id))

    @with_statuses
    async def Prefill(self, request: tgi.PrefillRequest, context: Context) -> tgi.PrefillResponse:
        batch = request.batch
        response = tgi.PrefillResponse()
        if request.HasField("cached_batch"):
            raise InvalidRequest("needs chunking, which Info does not offer", "cached_batch")
        check_num_entries(batch.requests, "batch.requests")
        _check_ids([one.id for one in batch.requests], "batch.requests")
        caller = caller_of(context.peer())
        batches = self._batches_of(context)
        async with batches.lock, self._step(batches, batch.id, [], response) as entries:
            for one in batch.requests:
                async with self._generator.pacer.piece(caller.path):
                    translated = translate(one, self._settings)
                    stream = self._streams.open(caller, may_go_unread=True)
                entry = BatchEntry(one.id, translated, stream)
                entries.append(entry)
                entry.responses = await self._generator.start(entry.stream, entry.request, AHEAD_TOKENS)
        return response

    @with_statuses
    async def Decode(self, request: tgi.DecodeRequest, context: Context) -> tgi.DecodeResponse:
        check_num_entries(request.batches, "batches")
        ids = [batch.id for batch in request.batches]
        response = tgi.DecodeResponse()
        _check_ids(ids, "batches")
        batches = self._batches_of(context)
        async with batches.lock:
            _check_ids([entry.id for id_ in ids for entry in batches.find(id_)], "batches.request_ids")
            entries = [entry for id_ in ids for entry in batches.by_id.pop(id_)]
            async with self._step(batches, ids[0], entries, response):  # they become one, with the first one's id
                response.concat_ns = 0
        return response

    @contextlib.asynccontextmanager
    async def _step(
        self, batches: Batches, batch_id: int, entries: list[BatchEntry], response: StepResponse
    ) -> AsyncIterator[list[BatchEntry]]:
        """Once the `with` block has ended, put each entry's next token in the response, and keep them as a batch.

        A call that fails or is cancelled takes its entries along.
        """
        started = time.monotonic_ns()
        is_kept = False
        try:
            yield entries
            response.generations.extend([await self._next(entry) for entry in entries if not entry.is_finished])
            is_kept = not all(entry.is_finished for entry in entries)
            if is_kept:
                self._close(batches.by_id.pop(batch_id, []))
                batches.by_id[batch_id] = entries
                response.batch.CopyFrom(batches.describe(batch_id))
            response.total_ns = time.monotonic_ns() - started
            response.forward_ns = response.total_ns
        except TokenloomError as error:
            self._close(entries, error)
            if isinstance(error, InvalidRequest):
                raise error.renamed(FIELD_NAMES) from None
            raise
        finally:
            self._close(entry for entry in entries if entry.is_finished or not is_kept)

    async def _next(self, entry: BatchEntry) -> tgi.Generation:
        await asyncio.sleep(0)  # its token is usually there, and a large batch would else keep the thread to itself
        sequence = entry.request.sequence
        prompt_logprobs = [math.nan]  # nothing predicts the first token
        async for response in entry.responses:
            prompt_logprobs += [token.logprob for token in response.output.prompt_tokens]
            if response.output.tokens:
                break
        token = response.output.tokens[0]
        generation = tgi.Generation(request_id=entry.id, tokens=self._tokens([token.id], [token.logprob]))
        if not generation.tokens.is_special[0]:
            generation.tokens.texts[0] = response.text
        if sequence.logprobs.prompt_from and not entry.texts:
            async with self._generator.pacer.piece(entry.stream.caller.path):
                generation.prefill_tokens.CopyFrom(self._tokens(sequence.prompt_ids, prompt_logprobs))
            generation.prefill_tokens.ClearField("is_special")
        if sequence.logprobs.top:
            async with self._generator.pacer.piece(entry.stream.caller.path):
                generation.top_tokens.append(self._tokens(token.top_ids, token.top_logprobs))
        entry.texts.append(response.text)
        if reason := response.output.finish.reason:
            entry.is_finished = True
            generation.generated_text.CopyFrom(_generated_text(entry, reason))
        return generation

    def _tokens(self, ids: Sequence[int], logprobs: Iterable[float]) -> tgi.Tokens:
        tokenizer = self._generator.tokenizer
        specials = [id_ in tokenizer.special_ids for id_ in ids]
        return tgi.Tokens(ids=ids, logprobs=logprobs, texts=map(tokenizer.token_text, ids), is_special=specials)

    def _batches_of(self, context: Context) -> Batches:
        return self._batches[caller_of(context.peer()).key.name]

    def _close(self, entries: Iterable[BatchEntry], error: TokenloomError | None = None) -> None:
        for entry in entries:
            self._streams.close(entry.stream, error)


def _generated_text(entry: BatchEntry, reason: pb.FinishReason) -> tgi.GeneratedText:
    sampling = entry.request.sequence.sampling
    return tgi.GeneratedText(
        text="".join(entry.texts),
        generated_tokens=len(entry.texts),
        finish_reason=_REASONS.get(reason, tgi.FINISH_REASON_STOP_SEQUENCE),
        seed=sampling.seed if sampling.temperature else None,
    )


def _check_ids(ids: list[int], name: str) -> None:
    if not ids or len(set(ids)) < len(ids):
        raise InvalidRequest("must have one or more ids, all different", name)
