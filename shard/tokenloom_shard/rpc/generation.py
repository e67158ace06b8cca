"""One sequence on a stream of its own, with text on the way in and on the way out."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

from tokenloom_proto import rules
from tokenloom_proto.allowances import ALLOWANCE_TOKENS, raised_allowance
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rotation import RotatingWorker
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.caller_stream import CallerStream
from tokenloom_shard.rpc.pacing import Pacer
from tokenloom_shard.rpc.statuses import error_of
from tokenloom_shard.rpc.streams import Streams
from tokenloom_shard.settings import GrpcSettings
from tokenloom_text.detokenizer import MAX_PARTIAL_BYTES, Detokenizer
from tokenloom_text.files import tokenizer_file
from tokenloom_text.prompts import encode_prompt
from tokenloom_text.stops import StoppedText, check_strings
from tokenloom_text.tokenizer import Tokenizer


class TextGenerator:
    """Runs a text request for a direct caller, which has no router to tokenize for it, pace it and find its stops.

    The logic of each of those is the router's own, in `tokenloom_text` and `tokenloom_proto`.
    """

    def __init__(self, streams: Streams, folder: Path, info: pb.InfoResponse, settings: GrpcSettings) -> None:
        self.pacer = Pacer()
        self._streams = streams
        self._folder = folder
        self._info = info
        self._settings = settings
        self._worker = RotatingWorker()  # however many callers tokenize, they take one core
        has_public_port = settings.grpc_port is not None or settings.tgi_grpc_port is not None
        if has_public_port and tokenizer_file(folder).is_file():
            _ = self.tokenizer.longest_token  # load it before steps run, since that holds the GIL

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    async def start(
        self, stream: CallerStream, request: pb.GenerateRequest, ahead: int = ALLOWANCE_TOKENS
    ) -> AsyncIterator[pb.GenerateResponse]:
        """Queue the sequence, which may run `ahead` tokens ahead of its reader. The caller closes the stream."""
        sequence = request.sequence
        text = request.text  # each read makes a copy
        has_text = bool(text)
        self._check(request, has_text)
        if has_text:
            ids = self._worker.submit(stream.caller.path, partial(self._tokenize, text, request))
            sequence.prompt_ids.extend(await asyncio.wrap_future(ids))
        async with self.pacer.piece(stream.caller.path):
            rules.check_sequence(sequence, self._info)
            maker = ResponseMaker(self.tokenizer, request, has_text, is_new_text=self._info.encoder_decoder)
        sequence.allowance = len(sequence.generated_ids) + ahead
        self._streams.prefill(stream, [sequence])
        return self._responses(stream, maker, sequence.id, sequence.allowance, ahead)

    async def _responses(
        self, stream: CallerStream, maker: "ResponseMaker", id_: int, allowance: int, ahead: int
    ) -> AsyncIterator[pb.GenerateResponse]:
        while True:
            for output in await stream.read():
                if error := error_of(output.finish):
                    raise error
                for response in maker.add(output):
                    if raised := raised_allowance(allowance, maker.num_tokens, ahead):
                        allowance = raised
                        self._streams.allow(stream, {id_: allowance})
                    if response.stop:
                        self._streams.release(stream, [id_])
                    yield response
                    if response.output.finish.reason:
                        return

    def _check(self, request: pb.GenerateRequest, has_text: bool) -> None:
        if has_text == bool(request.sequence.prompt_ids):
            raise InvalidRequest("or `sequence.prompt_ids` must be given, and not both", "text")
        for field in ("allowance", "pooling"):
            if request.sequence.HasField(field):
                raise InvalidRequest("cannot be used with Generate", f"sequence.{field}")
        if not has_text and (request.truncate or request.add_special_tokens):
            raise InvalidRequest("needs `text`", "truncate" if request.truncate else "add_special_tokens")
        check_strings(request.stop, self._settings.max_stop_sequences, "stop")

    def _tokenize(self, text: str, request: pb.GenerateRequest) -> Sequence[int]:
        context = self._info.limits.max_total_tokens
        add_special_tokens = request.add_special_tokens or not request.HasField("add_special_tokens")
        may_cut = 0 < request.truncate <= context
        ids = encode_prompt(self.tokenizer, text, add_special_tokens, context, cut_side="left" if may_cut else None)
        if ids is None:
            raise InvalidRequest(f"may have {context} tokens, but has {len(text)} characters", "text")
        return ids[-request.truncate :] if request.truncate else ids


class ResponseMaker:
    """Turns a sequence's outputs into responses of one token each, with their text, up to a stop string."""

    def __init__(self, tokenizer: Tokenizer, request: pb.GenerateRequest, has_text: bool, is_new_text: bool) -> None:
        """`is_new_text` says that the generated tokens do not continue the prompt, as in an encoder-decoder."""
        sequence = request.sequence
        self.num_tokens = len(sequence.generated_ids)
        self._min_new_tokens = sequence.stopping.min_new_tokens
        self._unsent_prompt_ids = list(sequence.prompt_ids) if has_text else []
        context = [] if is_new_text else sequence.prompt_ids[-MAX_PARTIAL_BYTES:]
        context += sequence.generated_ids[-MAX_PARTIAL_BYTES:]
        skip_special_tokens = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        detokenizer = Detokenizer(tokenizer, context or None, skip_special_tokens)
        self._text = StoppedText(detokenizer, list(request.stop), request.keep_stop)

    def add(self, output: pb.Output) -> Iterator[pb.GenerateResponse]:
        """An output has several tokens if drafts were accepted. All but the last get an output of their own."""
        for token in output.tokens[:-1]:
            early = pb.Output(id=output.id, prompt_tokens=output.prompt_tokens, tokens=[token])
            output.ClearField("prompt_tokens")
            yield self._respond(early)
        del output.tokens[:-1]
        yield self._respond(output)

    def _respond(self, output: pb.Output) -> pb.GenerateResponse:
        response = pb.GenerateResponse(output=output, prompt_ids=self._unsent_prompt_ids)
        self._unsent_prompt_ids = []
        self.num_tokens += len(output.tokens)
        reason = output.finish.reason
        _, response.text = self._text.add(
            output.tokens[0].id if output.tokens else None,
            is_stop_token=reason in (pb.FINISH_REASON_EOS, pb.FINISH_REASON_STOP_TOKEN),
            is_last=bool(reason),
            may_stop=self.num_tokens > self._min_new_tokens,
        )
        if self._text.matched:
            response.stop = self._text.matched
            response.output.finish.reason = pb.FINISH_REASON_STOP_STRING
        return response
