"""TGI's shard service, as one more direct caller. A batch is only a name for some requests; the planner makes steps."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tokenloom_proto.errors import InvalidRequest, NotFound
from tokenloom_proto.tgi import generate_pb2 as tgi
from tokenloom_proto.tgi import generate_pb2_grpc
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.access import Context, with_statuses
from tokenloom_shard.rpc.generation import Generator
from tokenloom_shard.rpc.streams import Stream, Streams, check_num_entries
from tokenloom_shard.scheduler.pages import PAGE_SIZE, pages_for
from tokenloom_shard.settings import GrpcSettings

Step = TypeVar("Step", tgi.PrefillResponse, tgi.DecodeResponse)

AHEAD_TOKENS = 4  # so that the model computes while the client makes its next call
_NAMES = {"prompt_ids": "inputs", "text": "inputs", "stop": "stop_sequences", "adapter": "adapter_id"}
_NAMES |= {"share_penalty": "frequency_penalty", "top_logprobs": "top_n_tokens", "logprobs.top": "top_n_tokens"}
_REASONS = {pb.FINISH_REASON_LENGTH: tgi.FINISH_REASON_LENGTH, pb.FINISH_REASON_EOS: tgi.FINISH_REASON_EOS_TOKEN}


@dataclass
class Entry:
    id: int
    request: pb.GenerateRequest
    stream: Stream
    responses: AsyncIterator[pb.GenerateResponse] = field(init=False)
    texts: list[str] = field(default_factory=list)  # one for each token
    is_finished: bool = False


class TgiService(generate_pb2_grpc.TextGenerationServiceServicer):
    def __init__(
        self, streams: Streams, generator: Generator, info: pb.InfoResponse, settings: GrpcSettings, address: str
    ) -> None:
        self._streams = streams
        self._generator = generator
        self._info = info
        self._settings = settings
        host, _, port = address.rpartition(":")
        self._address = f"{socket.gethostname()}:{port}" if host in ("0.0.0.0", "[::]") else address
        self._batches: dict[int, list[Entry]] = {}
        self._turn = asyncio.Lock()  # calls that touch batches run one at a time, as on TGI's shard

    async def Health(self, request: tgi.HealthRequest, context: Context) -> tgi.HealthResponse:
        return tgi.HealthResponse()

    async def ServiceDiscovery(
        self, request: tgi.ServiceDiscoveryRequest, context: Context
    ) -> tgi.ServiceDiscoveryResponse:
        return tgi.ServiceDiscoveryResponse(urls=[self._address])

    async def Info(self, request: tgi.InfoRequest, context: Context) -> tgi.InfoResponse:
        dtype, device = f"torch.{self._info.dtype}", self._info.device
        return tgi.InfoResponse(dtype=dtype, device_type=device, attention_impl="paged", block_size=PAGE_SIZE)

    @with_statuses
    async def Warmup(self, request: tgi.WarmupRequest, context: Context) -> tgi.WarmupResponse:
        limits = self._streams.limits(is_direct=True)
        total = request.max_total_tokens or limits.max_total_tokens
        most_input = min(limits.max_input_tokens, total - 1)
        for name, limit in (("max_total_tokens", limits.max_total_tokens), ("max_input_tokens", most_input)):
            if getattr(request, name) > limit:
                raise InvalidRequest(f"must be at most {limit}, got {getattr(request, name)}", name)
        return tgi.WarmupResponse(
            max_supported_total_tokens=min(limits.num_pages * PAGE_SIZE, 2**32 - 1),
            max_input_tokens=request.max_input_tokens or most_input,
            max_total_tokens=total,
        )

    async def ClearCache(self, request: tgi.ClearCacheRequest, context: Context) -> tgi.ClearCacheResponse:
        async with self._turn:
            for batch_id in [request.id] if request.HasField("id") else list(self._batches):
                self._close(self._batches.pop(batch_id, []))
        return tgi.ClearCacheResponse()

    @with_statuses
    async def FilterBatch(self, request: tgi.FilterBatchRequest, context: Context) -> tgi.FilterBatchResponse:
        check_num_entries(request.request_ids, "request_ids")
        async with self._turn:
            entries, kept = {entry.id: entry for entry in self._find(request.batch_id)}, set(request.request_ids)
            if not kept or not kept <= entries.keys():
                raise InvalidRequest("must name one or more of the batch's requests", "request_ids")
            self._batches[request.batch_id] = [entries.pop(id_) for id_ in dict.fromkeys(request.request_ids)]
            self._close(entries.values())
            return tgi.FilterBatchResponse(batch=self._describe(request.batch_id))

    @with_statuses
    async def Prefill(self, request: tgi.PrefillRequest, context: Context) -> tgi.PrefillResponse:
        batch, response = request.batch, tgi.PrefillResponse()
        if request.HasField("cached_batch"):
            raise InvalidRequest("needs chunking, which Info does not offer", "cached_batch")
        check_num_entries(batch.requests, "batch.requests")
        _check_ids([one.id for one in batch.requests], "batch.requests")
        async with self._turn, self._step(batch.id, [], response) as entries:
            for one in batch.requests:
                async with self._generator.pacer.turn():
                    entry = Entry(one.id, self._translate(one), self._streams.open(is_direct=True))
                entries.append(entry)
                entry.stream.may_go_unread = True
                entry.responses = await self._generator.start(entry.stream, entry.request, AHEAD_TOKENS)
        return response

    @with_statuses
    async def Decode(self, request: tgi.DecodeRequest, context: Context) -> tgi.DecodeResponse:
        check_num_entries(request.batches, "batches")
        ids, response = [batch.id for batch in request.batches], tgi.DecodeResponse()
        _check_ids(ids, "batches")
        async with self._turn:
            _check_ids([entry.id for id_ in ids for entry in self._find(id_)], "batches.request_ids")
            async with self._step(ids[0], [entry for id_ in ids for entry in self._batches.pop(id_)], response):
                response.concat_ns = 0
        return response

    @contextlib.asynccontextmanager
    async def _step(self, batch_id: int, entries: list[Entry], response: Step) -> AsyncIterator[list[Entry]]:
        """After the body, fills in a token of each entry. A call that fails or is cancelled takes its entries along."""
        started, is_kept = time.monotonic_ns(), False
        try:
            yield entries
            response.generations.extend([await self._next(entry) for entry in entries if not entry.is_finished])
            if is_kept := not all(entry.is_finished for entry in entries):
                self._close(self._batches.pop(batch_id, []))
                self._batches[batch_id] = entries
                response.batch.CopyFrom(self._describe(batch_id))
            response.forward_ns = response.total_ns = time.monotonic_ns() - started
        except InvalidRequest as error:
            raise error.renamed(_NAMES) from None
        finally:
            self._close(entry for entry in entries if entry.is_finished or not is_kept)

    async def _next(self, entry: Entry) -> tgi.Generation:
        await asyncio.sleep(0)  # its token is usually there, and a large batch would else keep the thread to itself
        sequence, scored = entry.request.sequence, [math.nan]
        async for response in entry.responses:
            scored += [token.logprob for token in response.output.prompt_tokens]
            if response.output.tokens:
                break
        token, reason = response.output.tokens[0], response.output.finish.reason
        generation = tgi.Generation(request_id=entry.id, tokens=self._tokens([token.id], [token.logprob]))
        if not generation.tokens.is_special[0]:
            generation.tokens.texts[0] = response.text
        if sequence.logprobs.prompt_from and not entry.texts:
            async with self._generator.pacer.turn():
                generation.prefill_tokens.CopyFrom(self._tokens(sequence.prompt_ids, scored))
            generation.prefill_tokens.ClearField("is_special")
        if sequence.logprobs.top:
            async with self._generator.pacer.turn():
                generation.top_tokens.append(self._tokens(token.top_ids, token.top_logprobs))
        entry.texts.append(response.text)
        if reason:
            entry.is_finished, end = True, generation.generated_text
            end.text, end.generated_tokens = "".join(entry.texts), len(entry.texts)
            end.finish_reason = _REASONS.get(reason, tgi.FINISH_REASON_STOP_SEQUENCE)
            if sequence.sampling.temperature:
                end.seed = sequence.sampling.seed
        return generation

    def _tokens(self, ids: Sequence[int], logprobs: Iterable[float]) -> tgi.Tokens:
        tokenizer = self._generator.tokenizer
        specials = [id_ in tokenizer.special_ids for id_ in ids]
        return tgi.Tokens(ids=ids, logprobs=logprobs, texts=map(tokenizer.token_text, ids), is_special=specials)

    def _translate(self, request: tgi.Request) -> pb.GenerateRequest:
        """A zero, which TGI's router never sends, is neutral; a temperature of zero is greedy."""
        p, stopping, chunks = request.parameters, request.stopping_parameters, request.input_chunks.chunks
        check_num_entries(chunks, "input_chunks")
        if any(chunk.HasField("image") for chunk in chunks):
            raise InvalidRequest("may have only text", "input_chunks")
        if not (text := "".join(chunk.text for chunk in chunks) or request.inputs):
            raise InvalidRequest("must not be empty", "inputs")
        if not stopping.max_new_tokens:
            raise InvalidRequest("must be at least 1", "max_new_tokens")
        is_sampling = p.do_sample or p.top_k or {p.temperature, p.top_p, p.typical_p} - {0, 1}
        watermark = pb.Watermark(gamma=self._settings.watermark_gamma, delta=self._settings.watermark_delta)
        sampling = pb.Sampling(
            temperature=p.temperature if is_sampling else 0,
            top_k=p.top_k,
            top_p=None if p.top_p in (0, 1) else p.top_p,
            typical_p=None if p.typical_p in (0, 1) else p.typical_p,
            seed=p.seed,
            repetition_penalty=None if p.repetition_penalty in (0, 1) else p.repetition_penalty,
            share_penalty=p.frequency_penalty,
            watermark=watermark if p.watermark else None,
        )
        prompt_from = 1 if request.prefill_logprobs else None
        sequence = pb.Sequence(
            sampling=sampling,
            stopping=pb.Stopping(max_new_tokens=stopping.max_new_tokens, ignore_eos=stopping.ignore_eos_token),
            logprobs=pb.Logprobs(top=request.top_n_tokens, stage=pb.LOGPROB_STAGE_SAMPLED, prompt_from=prompt_from),
            adapter=request.adapter_id,
        )
        if p.grammar and p.grammar_type == tgi.GRAMMAR_TYPE_JSON:
            sequence.grammar.json_schema = p.grammar
        elif p.grammar and p.grammar_type == tgi.GRAMMAR_TYPE_REGEX:
            sequence.grammar.regex = p.grammar
        elif p.grammar:
            raise InvalidRequest("must be JSON or REGEX if there is a grammar", "grammar_type")
        return pb.GenerateRequest(
            text=text,
            sequence=sequence,
            stop=stopping.stop_sequences,
            keep_stop=True,
            add_special_tokens=request.add_special_tokens,
            truncate=request.truncate,
        )

    def _find(self, batch_id: int) -> list[Entry]:
        if batch_id not in self._batches:
            raise NotFound(f"There is no batch {batch_id}")
        return self._batches[batch_id]

    def _describe(self, batch_id: int) -> tgi.CachedBatch:
        ids, sequences = zip(*((entry.id, entry.request.sequence) for entry in self._batches[batch_id]), strict=True)
        tokens = PAGE_SIZE * sum(pages_for(len(s.prompt_ids) + s.stopping.max_new_tokens - 1) for s in sequences)
        return tgi.CachedBatch(id=batch_id, request_ids=ids, size=len(ids), max_tokens=tokens, current_tokens=len(ids))

    def _close(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._streams.close(entry.stream)


def _check_ids(ids: list[int], name: str) -> None:
    if not ids or len(set(ids)) < len(ids):
        raise InvalidRequest("must have one or more ids, all different", name)
