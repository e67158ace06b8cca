"""The planner, the cache manager and transfers under random events, with a make-believe model.

Each layer's slot in a frame, and each block of a recurrent state, holds a name for the tokens that led up to it. So any
page that is shared, given back, evicted, advanced or transferred wrongly shows as soon as a layer reads it.
"""

import math
import pickle
from array import array
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.shard.scheduler.support import RECURRENT, layout_for, limits_for, make_sequence, planner_for
from tokenloom_proto import share_tree
from tokenloom_proto.errors import GenerationFailed, InvalidRequest
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.engine.outbox import Outbox
from tokenloom_shard.engine.transfers import MESSAGE_BYTES, Transfers
from tokenloom_shard.scheduler import claims
from tokenloom_shard.scheduler.chunk import ChunkResult
from tokenloom_shard.scheduler.sequence import State

STOP = 998
WRONG = 999
MOST_ADAPTERS = 2
PREFILL_TOKENS = 24
WINDOWS = [(0,), (40, 40, 0), (8, 70, 0, 70), (33,), (0, 0, 1, 1, 1, 1)]  # each layer's; 0 is the full context
WINDOWS += [(RECURRENT, 0), (RECURRENT, RECURRENT, 0, 0), (40, RECURRENT, 0), (RECURRENT,)]


@dataclass
class Expected:
    """What a sequence must give, and what it has given so far."""

    tokens: list  # its prompt and whole reply
    scope: tuple  # its salt and adapter
    next_scored: int
    sent: list
    num_finishes: int = 0


class ShardGroup:
    """An engine's parts. It stands in for the runner, for the ranks' commands and for the transfers' network."""

    def __init__(self, windows, expected, most_drafts, spare_pages):
        state_pages = layout_for(windows, most_drafts).state_pages
        pages = 8 + state_pages + (spare_pages if state_pages else 0)
        self.limits = limits_for(pages, prefill=PREFILL_TOKENS, adapters=MOST_ADAPTERS)
        self.windows = windows
        self.expected = expected
        self.planner = planner_for(self.limits, windows, most_drafts=most_drafts)
        self.outbox = Outbox(self.planner)
        info = pb.InfoResponse(vocab_size=1000, num_shards=1)
        self.transfers = Transfers(info, self.planner, self, self.outbox, frame_bytes=MESSAGE_BYTES // 3)
        self.transfers.connect(self)
        self.frames = defaultdict(dict)  # each has its contents by offset and row
        self.uses = {}  # what each frame was last written as
        self.weights_version = 0
        self.under_way = deque()
        self.offers = {}
        self.imports = []

    def add(self, sequence):
        self.planner.add(sequence)
        self.outbox.open(sequence)
        self.outbox.listen(sequence, lambda output: self.check_output(sequence, output))

    def step(self, overlaps, right=0, wrong=0, is_late=False):
        """Run a step with that many drafts that the model will draw too, and then that many that it will not.

        With `is_late`, every draw without drafts misses its grammar's mask.
        """
        plan = self.planner.plan()
        self.transfers.on_planned(plan)
        self.check_limits(list(plan.values()))
        for sequence, chunk in plan.items():
            if chunk.num_draws and chunk.num_tokens == 1:
                drafts = (self.expected[sequence].tokens + [STOP] * 20)[chunk.end :][:right] + [WRONG] * wrong
                if room := self.planner.make_room_for_drafts(sequence, chunk, len(drafts)):
                    self.planner.add_drafts(sequence, chunk, array("i", drafts[:room]))
        self.check_no_state_is_written_while_it_is_read(list(plan.values()))
        results = [self.compute(*entry) for entry in plan.items()]
        for index, chunk in enumerate(plan.values()):
            if is_late and chunk.num_draws == 1:
                results[index] = ChunkResult(is_late=True)
        self.under_way.append((plan, results))
        self.commit(leaving=1 if overlaps else 0)

    def update_weights(self):
        self.commit(leaving=0)
        self.weights_version += 1
        self.planner.start_afresh()

    def commit(self, leaving):
        while len(self.under_way) > leaving:
            for sequence, output in self.planner.commit(*self.under_way.popleft()):
                self.outbox.put(sequence, output)

    def check_limits(self, chunks):
        assert len(chunks) <= self.limits.max_batch_size
        assert sum(chunk.num_tokens for chunk in chunks if chunk.num_tokens > 1) <= PREFILL_TOKENS
        serials = [chunk.adapter_serial for chunk in chunks]
        assert len(set(serials) - {0}) <= MOST_ADAPTERS
        assert serials == sorted(serials)

    def compute(self, sequence, chunk):
        expected = self.expected[sequence]
        read = expected.tokens[: chunk.end - len(chunk.drafts)] + list(chunk.drafts)
        if self.follows_a_late_chunk(sequence):
            read[-1] = WRONG
        names = [hash((expected.scope, self.weights_version))]
        for token in read:
            names.append(hash((names[-1], token)))

        cache = self.planner.cache
        for layer, (window, place) in enumerate(zip(self.windows, cache.layout.layers, strict=True)):
            if window is RECURRENT:
                self.recur(chunk, place, [(layer, name, expected.scope) for name in names])
                continue
            table = chunk.page_tables[place.group]
            pages = dict(enumerate(table.pages(), table.first_page))
            first_read = max(0, chunk.start + 1 - window) if window else 0
            for position in range(first_read, chunk.end):
                page = pages[position // PAGE_SIZE]
                frame = page[place.frame_offset]
                slot = (place.offset, position % PAGE_SIZE)
                if position >= chunk.start:
                    assert cache.pool.holders[page] == 1
                    self.write(frame, place.group, slot, (layer, names[position + 1], expected.scope))
                assert self.frames[frame][slot] == (layer, names[position + 1], expected.scope)

        tokens = expected.tokens
        ends = range(chunk.end + 1 - chunk.num_draws, chunk.end + 1)
        drawn = [tokens[end] if end < len(tokens) and read[:end] == tokens[:end] else WRONG for end in ends]
        return ChunkResult([pb.Token(id=id_) for id_ in drawn], [pb.Token(rank=i) for i in chunk.scored])

    def follows_a_late_chunk(self, sequence):
        """Say whether its next token is the junk that a late draw leaves on the device."""
        earlier = [entry for plan, results in self.under_way for entry in zip(plan.values(), results, strict=True)]
        return any(result.is_late and before in sequence.under_way for before, result in earlier)

    def recur(self, chunk, place, names):
        """Do what a recurrent layer does. `names` has what its state is at each position."""
        move = chunk.state
        room = self.planner.cache.layout.replay_room
        assert move.start <= chunk.start <= move.start + room
        assert move.start <= move.end <= chunk.end <= move.end + room
        for frame, offset in place.input_blocks:
            assert move.source[frame] == move.target[frame]
            for position in range(move.start, chunk.start):
                assert self.frames[move.source[frame]][offset, position % room] == names[position + 1]
            for position in range(max(move.end, chunk.start), chunk.end):
                self.write(move.target[frame], "inputs", (offset, position % room), names[position + 1])
        for frame, offset in place.blocks:
            assert not move.start or self.frames[move.source[frame]][offset] == names[move.start]
            self.write(move.target[frame], "state", offset, names[move.end])

    def write(self, frame, use, slot, contents):
        if self.uses.get(frame, use) != use:
            self.frames[frame] = {}
        self.uses[frame] = use
        self.frames[frame][slot] = contents

    def check_no_state_is_written_while_it_is_read(self, chunks):
        for chunk in chunks:
            if chunk.state:
                others = [other for other in chunks if other is not chunk]
                written = {frame for other in others for frame in other.state.target}
                written |= {frame for each in chunks for table in each.page_tables for frame in table.frames}
                assert not written & {*chunk.state.source, *chunk.state.target}

    def check_output(self, sequence, output):
        expected = self.expected[sequence]
        assert not expected.num_finishes
        for token in output.prompt_tokens:
            assert token.rank == expected.next_scored
            expected.next_scored += 1
        expected.sent += [token.id for token in output.tokens]
        assert expected.sent == list(sequence.transcript.tokens[sequence.num_prompt :])
        assert sequence.num_generated <= sequence.allowance
        if output.finish.reason:
            expected.num_finishes += 1
        if output.finish.reason in (pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_STOP_TOKEN):
            assert expected.next_scored == sequence.num_prompt
            assert sequence.spec.is_exported or list(sequence.transcript.tokens) == expected.tokens

    def check_every_frame_is_in_exactly_one_state(self):
        pool = self.planner.cache.pool
        allocations = [sequence.allocation for sequence in self.planner.sequences if sequence.allocation]
        pages = [page for each in allocations for table in each.tables for page in table.pages()]
        pages += [page for each in allocations if each.state for page in each.state.pages()]
        pages += [source for _, source in self.planner.cache.states.departures.values()]
        assert pool.holders == Counter(pages)
        held = [frame for page in pool.holders for frame in page]
        cached = [frame for page in pool.cached for frame in page]
        assert sorted([*held, *cached, *pool.free]) == list(range(pool.num_frames))
        assert (pool.num_held_frames, pool.num_cached_frames) == (len(held), len(cached))
        for sequence in self.planner.sequences:
            assert bool(sequence.allocation) == (sequence.state in (State.RUNNING, State.RESERVED))

    def check_windows_are_given_back(self):
        for sequence in self.planner.sequences:
            if sequence.state is State.RUNNING and not sequence.under_way:
                for window, place in zip(self.windows, self.planner.cache.layout.layers, strict=True):
                    if window:
                        first_held = sequence.allocation.tables[place.group].first_page * PAGE_SIZE
                        assert sequence.num_planned - first_held < window + PAGE_SIZE

    def read_frames(self, frames, parts):
        used_bytes = self.planner.cache.layout.used_bytes
        sent = [dict(self.frames[frame]) if used_bytes[part] else {} for frame, part in zip(frames, parts, strict=True)]
        return lambda: pickle.dumps(sent)

    def write_frames(self, frames, data):
        for frame, contents in zip(frames, pickle.loads(data), strict=True):
            self.frames[frame] = contents
            self.uses.pop(frame, None)

    def clear_frames(self, frames):
        self.write_frames(frames, pickle.dumps([{} for _ in frames]))

    def offer(self, export, first):
        self.offers[export.key] = (export, first)

    def pull(self, import_):
        self.imports.append(import_)


def carry(prefill, decode, import_, scope, lost_message):
    """Do what the network's half of a transfer does, and say whether all pages came.

    It yields wherever other work may come between.
    """
    while import_.key not in prefill.offers:
        yield
    export, first = prefill.offers.pop(import_.key)
    try:
        if not decode.transfers.accept_first(import_, first):
            return False
        while not import_.reserved.done():
            yield
        first_page, num_messages = import_.reserved.result()
        assert prefill.transfers.start_sending(export, first_page) == num_messages
        for message in range(num_messages):
            data = prefill.transfers.read(export, fingerprint="")
            frames = pickle.loads(data)
            assert {contents[2] for frame in frames for contents in frame.values()} <= {scope}  # and nobody else's
            yield
            if message == lost_message:
                return False
            decode.transfers.write(import_, data)
        return True
    finally:
        prefill.transfers.let_go(export)


REQUESTS = st.fixed_dictionaries(
    {
        "family": st.integers(1, 2),
        "length": st.sampled_from([1, 30, 32, 33, 63, 64, 95, 120, 170]),
        "new": st.sampled_from([0, 1, 3, 40, 70]),
        "stops": st.booleans(),
        "priority": st.integers(0, 1),
        "owner": st.sampled_from("aab"),
        "request": st.integers(0, 1),
        "crosses_priority": st.booleans(),
        "is_background": st.sampled_from([False] * 5 + [True]),
        "may_be_late": st.booleans(),
        "salt": st.sampled_from([b"", b"", b"x"]),
        "adapter_serial": st.sampled_from([0, 0, 1, 2, 3]),
    }
)


class Simulation(RuleBasedStateMachine):
    @initialize(
        windows=st.sampled_from(WINDOWS),
        most_drafts=st.sampled_from([0, 4, 20]),
        spare_pages=st.sampled_from([0, 5, 40]),
    )
    def start(self, windows, most_drafts, spare_pages):
        self.expected = {}
        self.prefill = ShardGroup(windows, self.expected, 0, spare_pages)
        self.decode = ShardGroup(windows, self.expected, most_drafts, spare_pages)
        self.groups = [self.prefill, self.decode]
        self.pulls = {}

    def make(self, family, length, new, stops, **options):
        tokens = [family] * length + [3 + length] * new
        if stops and new:
            tokens[-1] = STOP
            new += 9
        options |= {"id_": len(self.expected), "stop_reasons": {STOP: pb.FINISH_REASON_STOP_TOKEN}}
        sequence = make_sequence(tokens[:length], new, **options)
        self.expected[sequence] = Expected(tokens, (options["salt"], options["adapter_serial"]), length, [])
        return sequence

    @rule(
        request=REQUESTS,
        group=st.sampled_from([0, 1, 1]),
        allowance=st.sampled_from([math.inf, math.inf, 0, 2]),
        prompt_from=st.sampled_from([999, 999, 1, 40]),
    )
    def arrive(self, request, group, allowance, prompt_from):
        sequence = self.make(**request, allowance=allowance)
        sequence.owed_scores = range(prompt_from, sequence.num_prompt)
        self.expected[sequence].next_scored = min(prompt_from, sequence.num_prompt)
        self.groups[group].add(sequence)

    @rule(request=REQUESTS, lost_message=st.sampled_from([None, None, 0, 1]))
    def arrive_split(self, request, lost_message):
        exported = self.make(**request, allowance=1, is_exported=True)
        imported = self.make(**request)
        imported.state = State.BLOCKED
        message = pb.Sequence(transfer={"room": str(imported.spec.id)})
        self.prefill.add(exported)
        self.prefill.transfers.start_export(exported, message)
        self.decode.add(imported)
        self.decode.transfers.start_import(imported, message)
        import_ = self.decode.imports.pop()
        self.pulls[import_] = carry(self.prefill, self.decode, import_, self.expected[imported].scope, lost_message)

    @rule(
        count=st.sampled_from([1, 1, 4, 35]),
        overlaps=st.booleans(),
        right=st.integers(0, 9),
        wrong=st.integers(0, 3),
        late_every=st.sampled_from([None, None, 3]),
    )
    def step(self, count, overlaps, right=0, wrong=0, late_every=None):
        for index in range(count):
            is_late = late_every is not None and index % late_every == 0
            for group in self.groups:
                if is_late:
                    group.step(overlaps, is_late=True)
                else:
                    group.step(overlaps, right, wrong)
            for import_, pull in list(self.pulls.items()):
                try:
                    next(pull)
                except StopIteration as stop:
                    self.end_pull(import_, is_whole=stop.value)
                except (GenerationFailed, InvalidRequest):
                    self.end_pull(import_)
                else:
                    if import_.cancelled.done():
                        self.end_pull(import_)

    def end_pull(self, import_, is_whole=False):
        sequence = import_.sequence
        has_its_prompt = is_whole and sequence.state is State.RESERVED
        self.pulls.pop(import_).close()
        self.decode.transfers.settle(import_, "It has ended")
        if has_its_prompt:
            assert (sequence.state, sequence.num_planned) == (State.RUNNING, sequence.num_prompt)

    @rule(updates_weights=st.booleans())
    def flush_or_update(self, updates_weights):
        for group in self.groups:
            if updates_weights:
                group.update_weights()
            else:
                group.planner.cache.forget_prefixes()

    @precondition(lambda self: self.pulls)
    @rule(pick=st.integers(0, 9))
    def lose_a_connection(self, pick):
        self.end_pull(list(self.pulls)[pick % len(self.pulls)])

    @rule(group=st.integers(0, 1), pick=st.integers(0, 9), cancels=st.booleans())
    def cancel_or_allow(self, group, pick, cancels):
        group = self.groups[group]
        if not group.planner.sequences:
            return
        sequence = group.planner.sequences[pick % len(group.planner.sequences)]
        if cancels:
            group.outbox.end(sequence, pb.FINISH_REASON_RELEASED)
        elif sequence.allowance < math.inf:
            group.planner.allow(sequence, sequence.allowance + 20)

    @invariant()
    def memory_is_accounted_for(self):
        for group in self.groups:
            group.check_every_frame_is_in_exactly_one_state()
            group.check_windows_are_given_back()

    def teardown(self):
        if not hasattr(self, "groups"):
            return
        for group in self.groups:
            for sequence in group.planner.sequences:
                group.planner.allow(sequence, 999)
        for _ in range(200 * len(self.expected)):
            if not any(group.planner.sequences for group in self.groups):
                break
            self.step(1, overlaps=True)
            self.time_out_untaken_offers()
        for group in self.groups:
            group.commit(leaving=0)  # a void chunk holds the snapshot that it reads until then
        assert [expected.num_finishes for expected in self.expected.values()] == [1] * len(self.expected)
        assert not any(group.planner.load().used_pages for group in self.groups)

    def time_out_untaken_offers(self):
        for key in self.prefill.offers.keys() - {import_.key for import_ in self.pulls}:
            export, _ = self.prefill.offers.pop(key)
            self.prefill.transfers.let_go(export, "Nobody came")


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    """Make the order change, and pages change hands for fairness' sake, within a few steps."""
    monkeypatch.setattr(share_tree.Peers, "turn", 8)
    monkeypatch.setattr(share_tree.Requests, "turn", 16)
    monkeypatch.setattr(share_tree, "FEW", 1)
    monkeypatch.setattr(share_tree, "SEARCH_EVERY_TOKENS", 8)
    monkeypatch.setattr(share_tree, "LOW_PATIENCE", share_tree.Patience(40, 1))
    monkeypatch.setattr(share_tree, "BACKGROUND_PATIENCE", share_tree.Patience(40, 1))
    monkeypatch.setattr(claims, "LEAD_TOKENS", 8)


TestSimulation = Simulation.TestCase
TestSimulation.settings = settings(max_examples=180, stateful_step_count=40)
