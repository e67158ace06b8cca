"""The sequences that a direct caller has sent together, from their acceptance until the last one ends."""

import time
from collections.abc import Sequence

import grpc

from tokenloom_proto import rules
from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.key_limits import Account
from tokenloom_proto.request_line import RequestLine
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.callers import Call
from tokenloom_shard.rpc.paid_allowances import Allow, PaidAllowances
from tokenloom_shard.rpc.statuses import error_of, status_of
from tokenloom_shard.rpc.usage import Usage, note_dropped


class DirectRequest:
    """Counts as one of its key's open requests, pays for its tokens, and is recorded once when it ends.

    It is one Generate, Pool or Prefill call, or one request of a TGI batch.
    """

    def __init__(self, call: Call, account: Account, usage: Usage, ids: list[int]) -> None:
        self._call = call
        self._account = account
        self._usage = usage
        self._unfinished = set(ids)
        self._unread_prompts: dict[int, int] = {}  # their lengths, by id, until the model has given an output for them
        self._allowances: PaidAllowances | None = None
        self._line = RequestLine(status=grpc.StatusCode.OK.name)
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._generated_tokens = 0

    def admit(self, sequences: Sequence[pb.Sequence], limits: pb.Limits, allow: Allow) -> None:
        """Charge the key for those of the request's sequences that are to run, or refuse it and charge nothing."""
        prompt_lengths = {each.id: len(each.prompt_ids) + len(each.generated_ids) for each in sequences}
        new_tokens = [max(0, rules.max_new_tokens(each, limits) - len(each.generated_ids)) for each in sequences]
        self._account.open_request()
        try:
            meter = self._account.admit(sum(prompt_lengths.values()), new_tokens)
        except TokenloomError:
            self._account.close_request()
            raise
        if meter:
            self._allowances = PaidAllowances(meter, sequences, allow)
        self._unread_prompts = prompt_lengths
        self._call.has_request = True

    def allowance(self, id_: int, asked: int) -> int:
        """Give the allowance that the engine may have now, for a sequence whose caller has raised its own."""
        return self._allowances.ask(id_, asked) if self._allowances else asked

    def add(self, output: pb.Output) -> None:
        """Count an output of one of its unfinished sequences."""
        error = error_of(output.finish)
        if not error and output.id in self._unread_prompts:
            self._prompt_tokens += self._unread_prompts.pop(output.id)
            self._cached_tokens += output.cached_tokens
        if output.tokens:
            if not self._generated_tokens:
                self._line.time_to_first_token = time.monotonic() - self._call.started_at
            self._generated_tokens += len(output.tokens)
            if self._allowances:
                self._allowances.count(output.id, len(output.tokens))
        if error:
            self._note_error(error)
        if output.HasField("finish"):
            self.finish(output.id)

    def finish(self, id_: int) -> None:
        """Stop counting a sequence, which has ended or which its caller has released."""
        self._unfinished.remove(id_)
        if self._allowances:
            self._allowances.finish(id_)
        if not self._unfinished:
            self._end()

    def cut_short(self, error: TokenloomError | None) -> None:
        """End it with its stream. Without an error, the caller has left."""
        if error:
            self._note_error(error)
        elif not self._line.reason:
            note_dropped(self._line)
        self._end()

    def _note_error(self, error: TokenloomError) -> None:
        if not self._line.reason:
            self._line.status = status_of(error).name
            self._line.note_error(error)

    def _end(self) -> None:
        self._account.close_request()
        if self._allowances:
            was_refused = self._line.outcome == "validation" and not self._prompt_tokens
            self._allowances.close(was_refused)
        self._line.prompt_tokens = self._prompt_tokens
        self._line.cached_tokens = self._cached_tokens
        self._line.generated_tokens = self._generated_tokens
        self._usage.record(self._call, self._line)
