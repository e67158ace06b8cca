"""The planner and the page pool, with a make-believe model that checks what each page holds."""

import itertools
from array import array
from collections import Counter, defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.pages import PAGE_SIZE
from tokenloom_shard.scheduler.planner import PATIENCE_STEPS, TURN_TOKENS, Planner, Result
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.settings import DIRECT_PRIORITIES

STOP, WRONG = 998, 999


def info_for(pages, batch=4, prefill=48):
    limits = pb.Limits(
        max_total_tokens=pages * PAGE_SIZE, max_batch_size=batch, max_batch_prefill_tokens=prefill, num_pages=pages
    )
    return pb.InfoResponse(limits=limits, vocab_size=1000, eos_token_ids=[0])


class Simulation(RuleBasedStateMachine):
    """A slot holds the tokens that led up to it, so any page that is shared, reused or evicted wrongly shows."""

    def __init__(self):
        super().__init__()
        self.info = info_for(pages=6)
        self.planner = Planner(self.info.limits)
        self.slots = {}
        self.in_flight = deque()
        self.truth = {}  # each sequence's prompt and whole reply
        self.scored = Counter()
        self.sent = defaultdict(list)
        self.finals = Counter()

    @rule(
        family=st.integers(1, 2),
        length=st.sampled_from([1, 30, 32, 33, 63, 64, 95, 120]),
        new=st.sampled_from([0, 1, 3, 40, 70]),
        priority=st.integers(0, 1),
        allowance=st.sampled_from([None, None, 0, 2]),
        prompt_from=st.sampled_from([None, None, 1, 40]),
        salt=st.sampled_from([b"", b"", b"x"]),
        stops=st.booleans(),
    )
    def arrive(self, family, length, new, priority, allowance, prompt_from, salt, stops):
        request = pb.Sequence(
            id=len(self.truth),
            prompt_ids=[family] * length,
            stopping=pb.Stopping(max_new_tokens=new + 9 * stops if new else 0, stop_token_ids=[STOP]),
            logprobs=pb.Logprobs(prompt_from=prompt_from and min(prompt_from, length)),
            priority=priority,
            allowance=allowance,
            cache_salt=salt,
        )
        sequence = Sequence("owner", request, self.info)
        self.truth[sequence] = [family] * length + [3 + length] * new
        if stops and new:
            self.truth[sequence][-1] = STOP
        self.planner.add(sequence)

    @rule(
        count=st.sampled_from([1, 1, 4, 35]), overlaps=st.booleans(), right=st.integers(0, 9), wrong=st.integers(0, 3)
    )
    def step(self, count, overlaps, right=0, wrong=0):
        """With that many drafts that the model will draw too, and then that many that it will not."""
        for _ in range(count):
            chunks = self.planner.plan()
            assert len(chunks) <= self.info.limits.max_batch_size
            assert sum(c.end - c.start for c in chunks if c.end - c.start > 1) <= 48
            for chunk in chunks:
                if chunk.draws and chunk.end - chunk.start == 1:
                    drafts = (self.truth[chunk.sequence] + [STOP] * 20)[chunk.end :][:right] + [WRONG] * wrong
                    if room := self.planner.make_room(chunk, len(drafts)):
                        self.planner.add_drafts(chunk, array("i", drafts[:room]))
            self.in_flight.append((chunks, list(map(self.compute, chunks))))
            while len(self.in_flight) > overlaps:
                for sequence, output in self.planner.commit(*self.in_flight.popleft()):
                    self.record(sequence, output)

    @precondition(lambda self: self.planner.sequences)
    @rule(pick=st.integers(0, 9), cancels=st.booleans())
    def cancel_or_allow(self, pick, cancels):
        sequence = self.planner.sequences[pick % len(self.planner.sequences)]
        if cancels:
            self.record(sequence, self.planner.finish(sequence, pb.FINISH_REASON_RELEASED))
        else:
            sequence.allowance += 20

    @invariant()
    def every_page_is_in_exactly_one_state(self):
        pool = self.planner.pool
        assert pool.holders == Counter(page for sequence in self.planner.sequences for page in sequence.pages)
        assert sorted([*pool.holders, *pool.cached, *pool.free]) == list(range(pool.num_pages))

    def teardown(self):
        for sequence in self.planner.sequences:
            sequence.allowance = 999
        for _ in range(200 * len(self.truth)):
            if self.planner.sequences:
                self.step(1, True)
        assert self.finals == Counter(list(self.truth))
        assert not self.planner.pool.holders

    def compute(self, chunk):
        sequence, truth = chunk.sequence, self.truth[chunk.sequence]
        read = truth[: chunk.end - len(chunk.drafts)] + list(chunk.drafts)
        for position in range(chunk.end):
            slot = (sequence.pages[position // PAGE_SIZE], position % PAGE_SIZE)
            content = (sequence.request.cache_salt, read[: position + 1])
            if position >= chunk.start:
                assert self.planner.pool.holders[slot[0]] == 1
                self.slots[slot] = content
            assert self.slots[slot] == content
        ends = range(chunk.end + 1 - chunk.draws, chunk.end + 1)
        drawn = [truth[end] if end < len(truth) and read[:end] == truth[:end] else WRONG for end in ends]
        return Result([pb.Token(rank=i) for i in chunk.scored], [pb.Token(id=id_) for id_ in drawn])

    def record(self, sequence, output):
        assert not self.finals[sequence]
        first = sequence.request.logprobs.prompt_from or sequence.num_prompt
        for token in output.prompt_tokens:
            assert token.rank == first + self.scored[sequence]
            self.scored[sequence] += 1
        self.sent[sequence] += [token.id for token in output.tokens]
        assert self.sent[sequence] == list(sequence.tokens[sequence.num_prompt :])
        assert sequence.num_generated <= sequence.allowance
        if output.finish.reason:
            self.finals[sequence] += 1
        if output.finish.reason in (pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_STOP_TOKEN):
            assert list(sequence.tokens) == self.truth[sequence]
            assert first + self.scored[sequence] == sequence.num_prompt


TestSimulation = Simulation.TestCase
TestSimulation.settings = settings(max_examples=75, stateful_step_count=40)


def planner_with(info, *requests):
    planner = Planner(info.limits)
    sequences = [Sequence("owner", pb.Sequence(**request), info) for request in requests]
    for sequence in sequences:
        planner.add(sequence)
    return planner, sequences


def step(planner):
    chunks = planner.plan()
    planner.commit(chunks, [Result([], [pb.Token(id=5)] * chunk.draws) for chunk in chunks])
    return [(chunk.sequence, chunk.end - chunk.start) for chunk in chunks]


def test_decoding_goes_on_while_a_long_prompt_is_chunked():
    planner, (short, long) = planner_with(info_for(20), {"prompt_ids": [1] * 8}, {"prompt_ids": [2] * 100})
    assert [step(planner) for _ in range(3)] == [
        [(short, 8), (long, 40)],
        [(short, 1), (long, 48)],
        [(short, 1), (long, 12)],
    ]


def test_the_newest_of_the_lowest_priority_gives_way_and_no_newer_equal_starts():
    requests = [{"prompt_ids": [i + 1] * 32, "priority": priority} for i, priority in enumerate([0, 0, 1, 0])]
    planner, (old, new, urgent, _) = planner_with(info_for(4, batch=3, prefill=96), *requests)
    assert step(planner) == [(urgent, 32), (old, 32), (new, 32)]
    assert step(planner) == [(urgent, 1), (old, 1)]
    assert planner.load().preemptions == 1


def test_a_paused_sequence_gives_way_first():
    paused = {"prompt_ids": [1] * 8, "priority": 9, "allowance": 1}
    planner, (first, second, third) = planner_with(info_for(3), paused, {"prompt_ids": [2] * 32}, {"prompt_ids": [3]})
    step(planner)
    assert step(planner) == [(second, 1), (third, 1)]
    assert not first.pages


@pytest.mark.parametrize("low", [-1, DIRECT_PRIORITIES[0]])
@pytest.mark.parametrize(("batch", "pages"), [(1, 99), (4, 6)], ids=["slots", "pages"])
def test_a_flood_of_higher_priority_starves_nobody_and_keeps_most_steps(low, batch, pages):
    info, new = info_for(pages, batch), TURN_TOKENS + 20
    lowly = [{"prompt_ids": [i] * 9, "priority": low, "stopping": {"max_new_tokens": new}} for i in (1, 2)]
    planner, (first, second) = planner_with(info, *lowly)
    steps, firsts = [], itertools.count(3)
    while second.num_generated < new:
        while len(planner.sequences) < 9:
            request = pb.Sequence(prompt_ids=[next(firsts)] + [3] * 69, stopping={"max_new_tokens": 20})
            planner.add(Sequence("owner", request, info))
        steps.append([sequence for sequence, _ in step(planner)])
        assert len(steps) < 5 * (PATIENCE_STEPS + TURN_TOKENS)
    assert first.num_generated == new
    assert not any(first in members or second in members for members in steps[:PATIENCE_STEPS])
    assert sum(first in members or second in members for members in steps) < len(steps) / 4


def test_waiting_behind_older_equals_earns_no_turn():
    planner, (old, _) = planner_with(info_for(99, batch=1), {"prompt_ids": [1]}, {"prompt_ids": [2]})
    assert all(step(planner) == [(old, 1)] for _ in range(2 * PATIENCE_STEPS))


def test_a_step_does_not_look_at_all_that_wait(monkeypatch):
    planner, _ = planner_with(info_for(99), *({"prompt_ids": [i + 1] * 40} for i in range(900)))
    looks, wanted = [], Sequence.num_wanted.fget
    monkeypatch.setattr(Sequence, "num_wanted", property(lambda self: looks.append(self) or wanted(self)))
    assert len(step(planner)) == len(set(looks)) == 2


@given(st.lists(st.integers(1, 48), min_size=1, max_size=30), st.integers(2, 6))
def test_an_encoder_gets_every_input_whole_and_once_and_the_oldest_never_waits(lengths, pages):
    info = info_for(pages)
    planner, seen = Planner(info.limits, prefix_caching=False), []
    for length in lengths:
        sequence = Sequence("owner", pb.Sequence(prompt_ids=[1] * length, stopping={"max_new_tokens": 0}), info)
        sequence.wholes = [range(length)]
        planner.add(sequence)
    while planner.sequences:
        oldest, chunks = planner.sequences[0], step(planner)
        assert chunks[0][0] is oldest and sum(count for _, count in chunks) <= 48
        assert all(count == sequence.num_prompt for sequence, count in chunks)
        seen += [count for _, count in chunks]
    assert sorted(seen) == sorted(lengths) and not planner.pool.holders and not planner.pool.cached
