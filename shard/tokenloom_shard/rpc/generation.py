"""One sequence on a stream of its own, with text on the way in and on the way out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from tokenloom_proto import rules
from tokenloom_proto.errors import GenerationFailed, InvalidRequest, Overloaded, TokenloomError, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.pacing import Pacer
from tokenloom_shard.rpc.streams import Stream, Streams
from tokenloom_shard.settings import GrpcSettings
from tokenloom_text.detokenizer import Detokenizer
from tokenloom_text.files import tokenizer_file
from tokenloom_text.stops import StoppedText, check_strings
from tokenloom_text.tokenizer import Tokenizer

_ERRORS: dict[int, Callable[[str], TokenloomError]] = {
    pb.FINISH_REASON_INVALID: InvalidRequest.from_message,
    pb.FINISH_REASON_FAILED: GenerationFailed,
    pb.FINISH_REASON_OVERLOADED: Overloaded,
    pb.FINISH_REASON_UNAVAILABLE: Unavailable,
}


class Generator:
    def __init__(self, streams: Streams, folder: Path, info: pb.InfoResponse, settings: GrpcSettings) -> None:
        self.pacer = Pacer()
        self._streams = streams
        self._folder = folder
        self._info = info
        self._settings = settings
        self._worker = ThreadPoolExecutor(1)  # however many callers tokenize, they take one core
        if {settings.grpc_port, settings.tgi_grpc_port} != {None} and tokenizer_file(folder).is_file():
            _ = self.tokenizer.longest_token  # now, since loading holds the GIL

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    async def start(
        self, stream: Stream, request: pb.GenerateRequest, ahead: int = 256
    ) -> AsyncIterator[pb.GenerateResponse]:
        """Queues the sequence, which may run `ahead` tokens ahead of its reader. The caller closes the stream."""
        sequence = request.sequence
        text = request.text  # each read makes a copy
        has_text = bool(text)
        self._check(request, has_text)
        if has_text:
            ids = await asyncio.wrap_future(self._worker.submit(self._tokenize, text, request))
            sequence.prompt_ids.extend(ids)
        async with self.pacer.turn():
            rules.check_sequence(sequence, self._info)
            transcript = Transcript(self.tokenizer, request, has_text, self._info.encoder_decoder)
        sequence.allowance = len(sequence.generated_ids) + ahead
        self._streams.prefill(stream, [sequence])

        async def responses(allowance: int) -> AsyncIterator[pb.GenerateResponse]:
            while True:
                for output in await stream.read():
                    if error := _ERRORS.get(output.finish.reason):
                        raise error(output.finish.message)
                    for response in transcript.add(output):
                        if allowance - transcript.num_tokens <= ahead // 2:
                            allowance = transcript.num_tokens + ahead
                            self._streams.allow(stream, {sequence.id: allowance})
                        if response.stop:
                            self._streams.release(stream, [sequence.id])
                        yield response
                        if response.output.finish.reason:
                            return

        return responses(sequence.allowance)

    def _check(self, request: pb.GenerateRequest, has_text: bool) -> None:
        if has_text == bool(request.sequence.prompt_ids):
            raise InvalidRequest("or `sequence.prompt_ids` must be given, and not both", "text")
        for field in ("allowance", "pooling"):
            if request.sequence.HasField(field):
                raise InvalidRequest("cannot be used with Generate", f"sequence.{field}")
        if not has_text and (request.truncate or request.add_special_tokens):
            raise InvalidRequest("needs `text`", "truncate" if request.truncate else "add_special_tokens")
        check_strings(request.stop, self._settings.max_stop_sequences, "stop")

    def _tokenize(self, text: str, request: pb.GenerateRequest) -> list[int]:
        context = self._info.limits.max_total_tokens
        most = context * self.tokenizer.longest_token  # more characters cannot fit, and would be slow to tokenize
        if len(text) > most and not 0 < request.truncate <= context:
            raise InvalidRequest(f"may have {context} tokens, but has {len(text)} characters", "text")
        adds = request.add_special_tokens or not request.HasField("add_special_tokens")
        return self.tokenizer.encode(text[-most:], adds)[-request.truncate :]


class Transcript:
    """Turns a sequence's outputs into responses of one token each."""

    def __init__(self, tokenizer: Tokenizer, request: pb.GenerateRequest, has_text: bool, is_new_text: bool) -> None:
        sequence = request.sequence
        self.num_tokens = len(sequence.generated_ids)
        self._request = request
        self._prompt_ids = list(sequence.prompt_ids) if has_text else []  # until they are sent
        context = [*([] if is_new_text else sequence.prompt_ids[-3:]), *sequence.generated_ids[-3:]]
        skips = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        self._text = StoppedText(Detokenizer(tokenizer, context or None, skips), list(request.stop), request.keep_stop)

    def add(self, output: pb.Output) -> Iterator[pb.GenerateResponse]:
        for token in output.tokens[:-1]:
            early = pb.Output(id=output.id, prompt_tokens=output.prompt_tokens, tokens=[token])
            output.ClearField("prompt_tokens")
            yield self._respond(early)
        del output.tokens[:-1]
        yield self._respond(output)

    def _respond(self, output: pb.Output) -> pb.GenerateResponse:
        response, self._prompt_ids = pb.GenerateResponse(output=output, prompt_ids=self._prompt_ids), []
        reason, id_ = output.finish.reason, output.tokens[0].id if output.tokens else None
        is_stop_token = reason in (pb.FINISH_REASON_EOS, pb.FINISH_REASON_STOP_TOKEN)
        self.num_tokens += len(output.tokens)
        may_stop = self.num_tokens > self._request.sequence.stopping.min_new_tokens
        _, response.text = self._text.add(id_, is_stop_token, bool(reason), may_stop)
        if self._text.matched:
            response.stop, response.output.finish.reason = self._text.matched, pb.FINISH_REASON_STOP_STRING
        return response
