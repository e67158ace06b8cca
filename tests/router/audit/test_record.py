"""What is kept of an answer makes a real engine compute the same bits again."""

import numpy as np
import pytest

from tests.support.engines import engine_for, generate, random_ids, sequence
from tests.support.models import save_case, save_tiny
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.audit import record as records
from tokenloom_router.audit.record import Backlog, make_record
from tokenloom_router.dispatch.replica import Fingerprints
from tokenloom_router.dispatch.ticket import Ticket


def record_of(request, output):
    ticket = Ticket(request, print)
    ticket.start_run(1, Fingerprints("a", ""))
    return make_record("id", ticket, output.tokens[:], output.pooled)


def num_compared(engine, *requests):
    """Audits the requests' answers, which must match, and gives how many numbers of each were compared."""
    for request in requests:
        request.raw_logprobs = not request.HasField("pooling")
    kept = [record_of(*pair) for pair in zip(requests, generate(engine, list(requests)), strict=True)]
    for record in filter(None, kept):
        assert record.read_score(generate(engine, [record.sequence])) == record.answer
    return [len(record.answer) // 4 if record else 0 for record in kept]


def test_nothing_that_a_request_asks_for_changes_the_raw_logprobs_or_is_changed_by_them(tiny):
    engine = engine_for(tiny, speculate=3, kv_cache_dtype="int8", max_batch_prefill_tokens=32)
    prompt = random_ids(20) * 3
    requests = [sequence(prompt, 20, temperature=0.7, top_k=5, repetition_penalty=1.4, logit_bias={7: 3})]
    requests += [sequence(prompt, 20, allowed_token_ids=prompt[:2]) for _ in range(3)]
    requests[0].logprobs.stage = pb.LOGPROB_STAGE_SAMPLED
    requests[1].ClearField("logprobs")
    rows = np.random.default_rng(0).normal(size=(10, engine.info.hidden_size)).astype("<f4")
    requests[2].embeddings.add(start=50, values=rows.tobytes(), bidirectional=True)
    unaudited = generate(engine, requests)

    assert num_compared(engine, *requests) == [20] * 4
    for before, after in zip(unaudited, generate(engine, requests), strict=True):
        for token in after.tokens:
            token.ClearField("raw_logprob")
        assert before.tokens == after.tokens


def test_under_longrope_only_what_one_pass_rotates_alike_is_compared(tmp_path):
    engine = engine_for(save_case(tmp_path, "phi3 longrope"))  # a sequence is long past 128 tokens
    requests = [sequence(random_ids(length), 12) for length in (100, 120, 127, 128, 129)]
    assert num_compared(engine, *requests) == [12, 8, 1, 0, 12]


def test_pooled_answers(tmp_path):
    engine = engine_for(save_tiny(tmp_path, "bert", head=""))
    requests = [pb.Sequence(prompt_ids=random_ids(9), pooling={"task": task}) for task in engine.info.tasks]
    assert num_compared(engine, *requests) == [60, 9 * 60]


def small_record(num_tokens=1):
    tokens = [pb.Token(id=5, raw_logprob=0.0)] * num_tokens
    return record_of(pb.Sequence(prompt_ids=[1]), pb.Output(tokens=tokens))


@pytest.mark.parametrize("other", [-0.0, 1e-45, float("nan")])
def test_bits_are_compared_and_not_values(other):
    record = small_record(3)
    score = record.read_score([pb.Output(prompt_tokens=[{"logprob": value} for value in (0.0, other, 1.0)])])
    assert record.first_difference(score) == 1


def test_the_backlog_is_bounded_and_gives_the_newest_first(monkeypatch):
    backlog = Backlog()
    kept = [small_record() for _ in range(records.MAX_RECORDS + 2)]
    assert sum(map(backlog.add, kept)) == 2
    assert backlog.pop() is kept[-1]

    monkeypatch.setattr(records, "MAX_BYTES", 3 * kept[0].num_bytes)
    assert (backlog.add(small_record(100)), len(backlog)) == (1, records.MAX_RECORDS - 1)
    backlog.add(small_record())
    assert len(backlog) == 3
