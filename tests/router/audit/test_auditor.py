"""The auditor over scripted replicas, for what real ones cannot be made to do on cue."""

import asyncio
import contextlib
import functools
import random

import pytest

from tests.router.dispatch.scripted import RecordingClient, dispatcher_over, serving_replica, until
from tokenloom_proto.errors import StartupError, TokenloomError, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.audit.auditor import Auditor
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.synchronizer import Synchronizer
from tokenloom_router.dispatch.ticket import Ticket
from tokenloom_router.settings import RouterSettings

RIGHT = -1.0
WRONG = -2.0


def in_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


class Shard(RecordingClient):
    """Gives every token one logprob."""

    def __init__(self, info, logprob):
        super().__init__()
        self.info = pb.InfoResponse.FromString(info.SerializeToString())
        self.logprob = logprob
        self.calls = []
        self.may_score = asyncio.Event()
        self.may_score.set()
        self.restart_error = None

    async def run_apart(self, sequence, timeout_s):
        self.calls.append("score" if sequence.share.background else "score at once")
        await self.may_score.wait()
        tokens = [{"logprob": self.logprob}] * (len(sequence.prompt_ids) - sequence.logprobs.prompt_from)
        return [pb.Output(prompt_tokens=tokens, finish={"reason": pb.FINISH_REASON_LENGTH})]

    async def ask_info(self):
        return self.info

    async def ask(self, method, request, timeout_s=None):
        self.calls.append(method)
        if method == "Restart" and self.restart_error:
            raise self.restart_error
        if method == "LoadAdapter":
            return self.info.adapters.add(name=request.name, fingerprint="x")
        reply = getattr(pb, f"{method}Response")()
        if method == "CheckWeights":
            reply.instance = self.info.instance
        return reply

    def end_stream(self):
        self.calls.append("end")


def replica(logprob=RIGHT, **fields):
    made = serving_replica()
    made.address = f"unix:{id(made)}"
    made.info.MergeFrom(pb.InfoResponse(**{"instance": "1", "batch_invariant": True} | fields))
    made.client = Shard(made.info, logprob)
    return made


@contextlib.asynccontextmanager
async def auditing(*replicas):
    fleet = Fleet(replicas)
    fleet.has_started.set()
    synchronizer = Synchronizer(fleet, {})
    auditor = Auditor(RouterSettings(audit_rate=1), fleet, synchronizer)
    running = asyncio.create_task(auditor.run([one.address for one in replicas]))
    try:
        yield auditor, synchronizer
    finally:
        running.cancel()
        await asyncio.wait([running])


def answer(auditor, *runs, adapter=""):
    """Each run is a replica and the logprobs that it gave."""
    ticket = Ticket(pb.Sequence(prompt_ids=[7654321], adapter=adapter), print)
    auditor.pick(ticket)
    tokens = []
    for author, logprobs in runs:
        ticket.start_run(1, author.fingerprints(adapter))
        ticket.note_author(author)
        output = pb.Output(tokens=[{"id": 1234567, "raw_logprob": logprob} for logprob in logprobs])
        ticket.receive(output)
        tokens += output.tokens
    auditor.take("the-id", ticket, tokens, b"")


async def outcomes(auditor, count=1):
    await until(lambda: auditor.counts.outcomes.total() == count)
    return dict(+auditor.counts.outcomes)


def restarted(*replicas):
    return [one for one in replicas if one.is_condemned]


@in_loop
async def test_two_that_each_stand_by_their_result_are_undecided_and_the_log_has_no_tokens(caplog):
    first, second = replica(), replica(WRONG)
    async with auditing(first, second) as (auditor, _):
        answer(auditor, (first, [RIGHT, RIGHT]))
        assert await outcomes(auditor) == {"undecided": 1}
    assert not restarted(first, second)
    assert first.client.calls == ["CheckWeights", "score at once"]
    assert second.client.calls == ["score", "CheckWeights", "score at once"]
    assert "'the-id', from token 0" in caplog.text and "nothing is restarted" in caplog.text
    assert "7654321" not in caplog.text and "1234567" not in caplog.text


@in_loop
async def test_a_third_finds_a_wrong_checker_which_is_kept_out_even_if_it_cannot_be_restarted(monkeypatch, caplog):
    monkeypatch.setattr(random, "choice", lambda options: options[0])
    first, second, third = replica(), replica(WRONG), replica()
    second.client.restart_error = TokenloomError("refused")
    async with auditing(first, second, third) as (auditor, synchronizer):
        answer(auditor, (first, [RIGHT]))
        assert await outcomes(auditor) == {"wrong": 1}
        await until(lambda: "Cannot restart" in caplog.text)
        assert restarted(first, second, third) == [second]
        assert second.client.calls[-2:] == ["end", "Restart"]
        with pytest.raises(Unavailable, match="yet to restart"):
            await synchronizer.join(second)


@pytest.mark.parametrize("unlike", [{"fingerprint": "b"}, {"batch_invariant": False}])
@in_loop
async def test_a_replica_that_may_compute_other_bits_is_not_asked(unlike):
    first, second = replica(), replica(WRONG, **unlike)
    async with auditing(first, second) as (auditor, _):
        answer(auditor, (first, [RIGHT]))
        assert await outcomes(auditor) == {"matched": 1}
    assert second.client.calls == []


@pytest.mark.parametrize("change", ["varies", "restarts", "author updated", "checker updated"])
@in_loop
async def test_an_answer_that_cannot_be_compared_blames_nobody(change):
    first, second, third = replica(batch_invariant=change != "varies"), replica(), replica()
    async with auditing(first, second, third) as (auditor, _):
        answer(auditor, (first, [WRONG]))
        if change == "restarts":
            first.info.instance = "2"
        for updated in {"author updated": [first], "checker updated": [second, third]}.get(change, []):
            updated.client.info.fingerprint = "b"  # by a call that went past the router
        assert await outcomes(auditor) == {"skipped": 1}
    assert not restarted(first, second, third)


@pytest.mark.parametrize("change", ["reload", "withdrawal"])
@in_loop
async def test_a_change_of_its_adapter_ends_an_audit_that_is_under_way(change):
    lone = replica()
    lone.client.may_score.clear()
    async with auditing(lone) as (auditor, synchronizer):
        await synchronizer.load_adapter("sql", "/folder")
        answer(auditor, (lone, [WRONG]), adapter="sql")
        await until(lambda: "score" in lone.client.calls)
        if change == "reload":  # other weights may have come and gone under the same name
            await synchronizer.load_adapter("sql", "/folder")
            lone.client.may_score.set()
        else:
            synchronizer.withdraw_adapter("sql")
        assert await outcomes(auditor) == {"skipped": 1}
    assert not restarted(lone)


@in_loop
async def test_of_a_split_answer_only_the_first_token_is_the_prefill_groups_alone():
    prefill, decode = replica(role="prefill"), replica(role="decode")
    async with auditing(prefill, decode) as (auditor, _):
        answer(auditor, (prefill, [RIGHT]), (decode, [WRONG]))
        assert await outcomes(auditor) == {"undecided": 1}
        answer(auditor, (prefill, [WRONG]), (decode, [WRONG]))
        assert await outcomes(auditor, 2) == {"undecided": 1, "wrong": 1}
        await until(lambda: "FlushCache" in decode.client.calls)
    assert restarted(prefill, decode) == [prefill]


@in_loop
async def test_what_began_before_a_restart_may_rest_on_its_pages_and_blames_no_other():
    first, second, third = replica(), replica(), replica()
    async with auditing(first, second, third) as (auditor, _):
        for _ in range(4):
            answer(auditor, (first, [WRONG]))
        await until(lambda: "Restart" in first.client.calls)
        answer(auditor, (second, [WRONG]))
        assert await outcomes(auditor, 5) == {"wrong": 1, "skipped": 4}
    assert restarted(first, second, third) == [first]
    assert first.client.calls.count("Restart") == 1


@in_loop
async def test_a_sequence_that_has_failed_over_still_moves_off_a_condemned_replica():
    replicas = [replica() for _ in range(3)]
    dispatcher = dispatcher_over(replicas)
    errors = []
    dispatcher.add(Ticket(pb.Sequence(prompt_ids=[1]), errors.append))
    for end in ("drop", "condemn"):
        await until(lambda: any(one.client.got for one in replicas))
        (current,) = [one for one in replicas if one.client.got]
        replicas.remove(current)
        getattr(current, end)()
        dispatcher.on_lost(current)
    await until(lambda: replicas[0].client.got or errors)
    assert not errors


@pytest.mark.parametrize(("rate", "expected"), [(0, 0), (0.1, 200), (1, 2000)])
def test_the_rate_is_the_share_that_is_picked(rate, expected, monkeypatch):
    monkeypatch.setattr(random, "random", random.Random(0).random)
    auditor = Auditor(RouterSettings(audit_rate=rate), Fleet(), None)
    tickets = [Ticket(pb.Sequence(), print) for _ in range(2000)]
    for ticket in tickets:
        auditor.pick(ticket)
    assert sum(ticket.sequence.raw_logprobs for ticket in tickets) == pytest.approx(
        expected, rel=0.2 if rate < 1 else 0
    )


@in_loop
async def test_other_machines_shards_need_the_admin_key():
    with pytest.raises(StartupError, match="--admin-key"):
        await Auditor(RouterSettings(audit_rate=1), Fleet(), None).run(["127.0.0.1:1"])
