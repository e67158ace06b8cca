"""Large calls and slow grammars are taken in slices between steps, and no answer changes for that."""

import asyncio
import itertools
import math
import random
import threading
from array import array
from collections import defaultdict
from concurrent.futures import Future

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import answer, engine_for, generate, random_ids, replanned, sequence
from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance import guide, masks
from tokenloom_shard.guidance.grammars import Constraint
from tokenloom_shard.rpc import arrivals, parsing
from tokenloom_shard.rpc.callers import ROUTER, Caller
from tokenloom_shard.rpc.streams import MAX_ENTRIES, Streams
from tokenloom_shard.sampling.state import SamplingState
from tokenloom_shard.scheduler import planner, walk
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript
from tokenloom_shard.settings import GrpcSettings

DIRECT = Caller("host", "host:1")


@pytest.fixture(scope="module")
def loaded(tiny_chat):
    return engine_for(tiny_chat)


@pytest.fixture
def engine(loaded):
    return replanned(loaded)


def parse(kind, data):
    """The message, and the sizes of its pieces."""
    message = kind()
    return message, list(parsing.merge_in_pieces(message, memoryview(data)))


IDS = st.lists(st.integers(0, 2**32 - 1), max_size=12)
SEQUENCES = st.builds(
    pb.Sequence,
    id=st.integers(0, 2**64 - 1),
    prompt_ids=IDS,
    priority=st.integers(-5, 5),
    embeddings=st.lists(st.builds(pb.Embeddings, values=st.binary(max_size=40)), max_size=2),
    grammar=st.builds(pb.Grammar, regex=st.text(max_size=30)),
    sampling=st.builds(
        pb.Sampling,
        temperature=st.floats(0, 2),
        logit_bias=st.dictionaries(st.integers(0, 999), st.floats(-9, 9), max_size=5),
        bad_words=st.lists(st.builds(pb.TokenIds, ids=IDS), max_size=3),
    ),
)


@settings(max_examples=60)
@given(st.lists(SEQUENCES, max_size=3), st.integers(10, 80), st.integers(0, 2**32))
def test_a_parse_in_pieces_agrees_with_protobufs_own(sequences, piece_bytes, seed):
    data = pb.PrefillRequest(handle="handle", sequences=sequences).SerializeToString()
    rng = random.Random(seed)
    variants = [data, data + data]
    for at in rng.choices(range(len(data)), k=20):
        variants += [data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :], data[:at] + data[at + 1 :]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "PIECE_BYTES", piece_bytes)
        for given_bytes in variants:
            try:
                expected = pb.PrefillRequest.FromString(given_bytes)
            except DecodeError:
                with pytest.raises(DecodeError):
                    parse(pb.PrefillRequest, given_bytes)
            else:
                parsed, _ = parse(pb.PrefillRequest, given_bytes)  # compared as bytes, since NaN equals nothing
                assert parsed.SerializeToString(deterministic=True) == expected.SerializeToString(deterministic=True)


def test_the_pieces_of_a_large_request_are_small():
    request = pb.PrefillRequest(sequences=[sequence(random_ids(8000))] * 800)
    parsed, sizes = parse(pb.PrefillRequest, request.SerializeToString())
    assert parsed == request
    assert max(sizes) <= 2 * parsing.PIECE_BYTES < request.ByteSize() / 4


def test_lists_that_no_model_could_take_are_refused_by_name():
    empty_sequence = pb.PrefillRequest(sequences=[pb.Sequence()]).SerializeToString()
    with pytest.raises(InvalidRequest, match="`sequences` has too many entries"):
        parse(pb.PrefillRequest, empty_sequence * 10**7)
    ids = pb.ReleaseRequest(ids=[2**63] * (parsing.MAX_LIST_BYTES // 10 + 1))
    with pytest.raises(InvalidRequest, match="`ids` may have"):
        parse(pb.ReleaseRequest, ids.SerializeToString())


def numbered(count, new=4, **fields):
    return [pb.Sequence(id=id_, prompt_ids=[5], stopping={"max_new_tokens": new}, **fields) for id_ in range(count)]


@pytest.fixture
def streams(engine, monkeypatch):
    """They admit one sequence for each step."""
    monkeypatch.setattr(arrivals, "SLICE_S", 0)
    return Streams(engine, GrpcSettings())


def test_steps_run_while_a_large_call_is_admitted_and_others_do_not_wait_for_it(engine, streams):
    large, small, router = streams.open(DIRECT), streams.open(Caller("host", "host:2")), streams.open(ROUTER)
    streams.prefill(large, numbered(50))
    streams.prefill(small, numbered(1))
    streams.prefill(router, numbered(1))
    assert streams.load().waiting_sequences == 52
    served = [set(engine.step()) for _ in range(3)]
    assert served == [{large.handle}, {router.handle, large.handle}, {router.handle, large.handle, small.handle}]
    streams.close(large)
    for _ in range(4):
        engine.step()
    assert (streams.load().waiting_sequences, streams.load().running_sequences) == (0, 0)


def test_a_sequence_that_is_yet_to_be_admitted_can_be_released_or_allowed_more(engine, streams):
    stream = streams.open(ROUTER)
    streams.prefill(stream, numbered(4, allowance=1))
    streams.deliver(engine.step())
    streams.release(stream, [0, 2])
    streams.allow(stream, {1: 4, 3: 4})
    for _ in range(8):
        streams.deliver(engine.step())
    counts, reasons = defaultdict(int), []
    while stream.unfinished:
        for output in asyncio.run(stream.read()):
            counts[output.id] += len(output.tokens)
            if output.HasField("finish"):
                reasons.append((output.id, output.finish.reason))
    released, length = pb.FINISH_REASON_RELEASED, pb.FINISH_REASON_LENGTH
    assert sorted(reasons) == [(0, released), (1, length), (2, released), (3, length)]
    assert counts == {0: 1, 1: 4, 2: 0, 3: 4}


def test_a_change_of_adapter_waits_only_for_the_sequences_that_have_named_it(engine, streams):
    async def play():
        stream = streams.open(ROUTER)
        streams.prefill(stream, numbered(3, adapter="tuned"))
        await streams.await_arrivals("other")
        waiting, abandoned = (asyncio.create_task(streams.await_arrivals("tuned")) for _ in range(2))
        await asyncio.sleep(0)
        abandoned.cancel()
        streams.prefill(stream, [pb.Sequence(id=9, prompt_ids=[5], adapter="tuned")])
        engine.step()
        streams.release(stream, [1])
        assert not (await asyncio.wait([waiting], timeout=0.01))[0]
        engine.step()
        await asyncio.wait_for(waiting, 60)
        assert streams.load().waiting_sequences == 1
        streams.close(stream)
        engine.step()

    asyncio.run(play())


def test_a_call_may_list_only_so_many_ids(streams):
    stream, ids = streams.open(DIRECT), range(MAX_ENTRIES + 1)
    with pytest.raises(InvalidRequest, match="`ids`"):
        streams.release(stream, ids)
    with pytest.raises(InvalidRequest, match="`allowances`"):
        streams.allow(stream, dict.fromkeys(ids, 1))


def test_choices_share_their_lists_and_keep_no_copy(engine):
    bias = dict.fromkeys(range(100, 1100), 1.0)
    requests = [sequence([5], logit_bias=bias | {7: value}, seed=seed) for seed, value in enumerate([100, 100, -100])]
    transcript = Transcript(array("i", [5]), PromptLayout(1))
    first, second, other = (SamplingState(request, transcript, [], engine.info.vocab_size) for request in requests)
    assert first.lists is second.lists is not other.lists
    assert not first.settings.logit_bias
    assert second.settings.seed == 1
    assert [output.tokens[0].id == 7 for output in generate(engine, requests)] == [True, True, False]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_embeddings_that_are_not_finite_are_refused_by_name(engine, value):
    rows = np.ones((2, engine.info.hidden_size), "<f4")
    good, bad = sequence([0, 0]), sequence([0, 0])
    good.embeddings.add(values=rows.tobytes())
    rows[1, -1] = value
    bad.embeddings.add(values=rows.tobytes())
    served, refused = generate(engine, [good, bad])
    assert len(served.tokens) == 8
    assert refused.finish.reason == pb.FINISH_REASON_INVALID
    assert refused.finish.message.startswith("`embeddings` must have only finite")


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_every_float_of_sampling_must_be_finite(engine, value):
    def floats(kind):
        return [field.name for field in kind.DESCRIPTOR.fields if field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT)]

    cases = {name: {name: value} for name in floats(pb.Sampling)}
    cases |= {f"watermark.{name}": {"watermark": {name: value}} for name in floats(pb.Watermark)}
    cases |= {"logit_bias": {"logit_bias": {5: 1, 6: value, 7: 1}}}
    outputs = generate(engine, [sequence([5], **sampling) for sampling in cases.values()])
    for name, output in zip(cases, outputs, strict=True):
        assert output.finish.reason == pb.FINISH_REASON_INVALID
        assert output.finish.message.startswith(f"`{name}`")


@pytest.mark.parametrize("overlaps", [False, True])
def test_others_run_while_a_mask_is_late_and_its_answer_is_the_same(engine, monkeypatch, overlaps):
    slow = sequence(random_ids(30), 12, temperature=1, repetition_penalty=1.3)
    slow.grammar.regex = "[a-z ]{900}"
    slow.hidden_states = True
    (expected,) = generate(engine, [slow])

    permits, advance = threading.Semaphore(0), Constraint.advance

    def advance_when_permitted(constraint, tokens):
        assert not tokens or permits.acquire(timeout=60)
        advance(constraint, tokens)

    monkeypatch.setattr(Constraint, "advance", advance_when_permitted)
    monkeypatch.setattr(masks, "STEP_S", 0)
    monkeypatch.setattr(engine.runner.kernels, "overlaps", overlaps)
    engine.add("slow", [slow])
    outputs = []
    while not outputs:
        outputs += engine.step().get("slow", [])
    engine.add("other", [sequence([5])])
    steps = [engine.step() for _ in range(10)]
    assert [len(output.tokens) for step in steps for output in step.get("other", [])] == [1] * 8
    assert not any("slow" in step for step in steps)

    permits.release(100)
    while not outputs[-1].finish.reason:
        outputs += engine.step().get("slow", [])
    assert [token for output in outputs for token in answer(output)] == answer(expected)
    assert b"".join(output.hidden_states for output in outputs) == expected.hidden_states


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1, "typical_p": 0.5},
        {"watermark": {"gamma": 0.5, "delta": 2}},
        {"allowed_token_ids": range(9000)},
    ],
    ids=lambda sampling: list(sampling)[-1],
)
def test_heavy_draws_take_turns_and_leave_room_for_others(engine, monkeypatch, sampling):
    monkeypatch.setattr(planner, "MOST_HEAVY", 2)
    monkeypatch.setattr(walk, "MOST_HEAVY_STARTS", 2)
    engine.add("heavy", numbered(4, new=100, sampling=sampling))
    engine.add("plain", numbered(1, new=100))
    steps = [engine.step() for _ in range(6)]
    served = [[output.id for output in step["heavy"]] for step in steps]
    assert served == [[0, 1], [0, 1, 2, 3], [0, 1], [2, 3], [0, 1], [2, 3]]
    assert all(step["plain"] for step in steps)


@pytest.mark.parametrize("overlaps", [False, True])
def test_late_masks_heavy_draws_and_preemption_together_change_no_answer(loaded, monkeypatch, overlaps):
    def requests():
        made = []
        for seed in range(8):
            sampling = {"temperature": 1, "seed": seed, "frequency_penalty": 0.5, "typical_p": 0.9 if seed % 2 else 1}
            request = sequence(random_ids(25 + seed, seed // 2), 20, prompt_from=1 if seed < 3 else None, **sampling)
            if seed < 6:
                request.grammar.regex = "[a-z ]{900}"
                request.processor.name = "counting"
            made.append(request)
        return made

    def start_counting(_):
        """Starts a processor whose effect depends on how often it has been called."""
        calls = itertools.count()
        return lambda logits, *_: logits.roll(next(calls))

    monkeypatch.setattr(loaded.guides.processors, "start", start_counting)
    monkeypatch.setattr(rules, "check_preparable", lambda *_: None)  # it is not installed
    expected = list(map(answer, generate(replanned(loaded), requests())))
    assert all(expected)

    rng = random.Random(0)
    num_late = 0

    def late_at_random(mask_requests):
        nonlocal num_late
        masks.advance_constraints(mask_requests)
        for constraint, _, _ in mask_requests:
            if constraint.num_read and rng.random() < 0.3:
                constraint.advancing = Future()  # as if a worker finished just after the step's wait
                constraint.advancing.set_result(None)
                num_late += 1

    monkeypatch.setattr(guide, "advance_constraints", late_at_random)
    monkeypatch.setattr(planner, "MOST_HEAVY", 1)
    monkeypatch.setattr(loaded.runner.kernels, "overlaps", overlaps)
    assert list(map(answer, generate(replanned(loaded), requests()))) == expected
    assert num_late

    def without_processors():  # with overlap, a preempted draw has been shown to its processor, and is shown again
        made = requests()
        for request in made:
            request.ClearField("processor")
        return made

    tight = replanned(loaded, num_pages=5, max_batch_prefill_tokens=16)
    assert list(map(answer, generate(tight, without_processors()))) == [
        answer(generate(replanned(loaded), [request])[0]) for request in without_processors()
    ]
    assert tight.load().preemptions
    assert not tight.load().used_pages


def test_an_adapter_is_changed_only_once_the_sequences_that_named_it_are_admitted(engine, streams):
    async def steps_until_admitted():
        streams.prefill(streams.open(ROUTER), numbered(2, adapter="a"))
        await streams.await_arrivals("b")
        waiting = asyncio.create_task(streams.await_arrivals("a"))
        engine.step()
        await asyncio.sleep(0.1)
        assert not waiting.done()
        engine.step()
        await asyncio.wait_for(waiting, 60)

    asyncio.run(steps_until_admitted())
