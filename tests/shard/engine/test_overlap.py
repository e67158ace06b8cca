"""On a GPU, each step is launched before the one ahead of it is committed. That must change no answer.

The C kernels are made to claim that they overlap, which gives the engine the same order of work as on a card.
"""

import contextlib
import subprocess
import sys
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shard.speculation.test_speculation import any_request
from tests.support import engines
from tests.support.checks import SEEDED, check_same_answer, others, subjects
from tests.support.engines import (
    C_KERNELS,
    answer,
    engine_for,
    generate,
    random_ids,
    ranks_for,
    replanned,
    sequence,
    with_adapters,
)
from tests.support.models import save_adapter, save_case
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.cpu import CpuKernels

KERNELS = C_KERNELS[0]
MAKE_OVERLAP = "from tokenloom_shard.kernels.cpu import CpuKernels; CpuKernels.overlaps = True"


class Watch:
    """Stands between an engine and its runner, and counts the steps that start before the last one has been read."""

    def __init__(self, runner):
        self.overlapped_steps = 0
        self._has_unread_step = False
        self._forward = runner.forward
        self._sample = runner.sample

    def forward(self, chunks):
        self.overlapped_steps += self._has_unread_step
        return self._forward(chunks)

    def sample(self, chunks, hidden):
        results = self._sample(chunks, hidden)
        self._has_unread_step = True

        def read():
            self._has_unread_step = False
            return results()

        return read


@contextlib.contextmanager
def overlapping(engine):
    """Within this, the steps of every engine on the same runner overlap. It fails if none did."""
    watch = Watch(engine.runner)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuKernels, "overlaps", True)
        patch.setattr(engine.runner, "forward", watch.forward)
        patch.setattr(engine.runner, "sample", watch.sample)
        yield watch
    assert watch.overlapped_steps > 0


def all_of(output):
    return answer(output), output.finish, output.hidden_states, output.pooled


def check_unchanged(engine, requests, **limits):
    """Compare overlapped steps under these limits with plain ones without drafts. Give their outputs and load."""
    plain = replanned(engine)
    plain.speculator = None
    expected = generate(plain, requests)
    engine = replanned(engine, **limits)
    with overlapping(engine):
        outputs = generate(engine, requests)
    assert list(map(all_of, outputs)) == list(map(all_of, expected))
    assert engine.load().used_pages == 0
    return outputs, engine.load()


@pytest.fixture(scope="module")
def engine(tiny):
    return engine_for(tiny, kernels=KERNELS, dtype="bfloat16")


def test_alone_crowded_cached_chunked_and_preempted(engine):
    check_unchanged(engine, subjects() + others())
    with overlapping(engine):
        check_same_answer(engine)


def test_every_step_but_the_first_overlaps(engine):
    with overlapping(engine) as watch:
        generate(replanned(engine), [sequence(random_ids(9), 20)])
    assert watch.overlapped_steps == 19


@settings(max_examples=25)
@given(st.lists(any_request(), min_size=1, max_size=4), st.sampled_from([4, 99]), st.sampled_from([13, 500]))
def test_any_penalties_bans_and_stops(engine, requests, pages, budget):
    check_unchanged(engine, requests, num_pages=pages, max_batch_prefill_tokens=budget)


@pytest.mark.parametrize("length", [30, 31, 32])
def test_the_step_after_a_stop_token_is_dropped_and_spoils_no_page(engine, length):
    stopped = sequence(random_ids(length), logit_bias={7: 100})
    stopped.stopping.stop_token_ids.append(7)
    stopped.stopping.min_new_tokens = 1
    waiting = sequence(random_ids(50, 1))  # it takes over the pages that the dropped step wrote to
    outputs, _ = check_unchanged(engine, [stopped, waiting], num_pages=2)
    assert outputs[0].finish.reason == pb.FINISH_REASON_STOP_TOKEN
    assert len(outputs[0].tokens) == 2


def test_scored_prompts_and_hidden_states_in_chunks_and_preempted(engine):
    requests = [sequence(random_ids(50 + i, i), 30, prompt_from=1 + 20 * i) for i in range(3)]
    requests[0].hidden_states = requests[2].hidden_states = True
    outputs, load = check_unchanged(engine, requests, num_pages=6, max_batch_prefill_tokens=23)
    assert load.preemptions > 0
    assert outputs[2].hidden_states and outputs[2].prompt_tokens


@settings(max_examples=20)
@given(st.dictionaries(st.integers(0, 25), st.integers(1, 3), min_size=1), st.sampled_from([3, 5, 99]))
def test_a_release_with_a_step_under_way_ends_that_sequence_and_harms_no_other(engine, releases, pages):
    """`releases` gives the sequence that is released before a step."""
    requests = [sequence(random_ids(20 + 3 * i, i), 30, **SEEDED) for i in range(4)]
    expected = generate(replanned(engine), requests)
    engine = replanned(engine, num_pages=pages)
    merged = defaultdict(pb.Output)
    with overlapping(engine):
        engine.add("test", requests)
        for step in range(150):
            if step in releases:
                engine.release("test", [releases[step]])
            for output in engine.step().get("test", []):
                assert not merged[output.id].finish.reason
                merged[output.id].MergeFrom(output)
    for id_, whole in enumerate(map(answer, expected)):
        if id_ in releases.values():
            assert merged[id_].finish.reason == pb.FINISH_REASON_RELEASED
            assert answer(merged[id_]) == whole[: len(merged[id_].tokens)]
        else:
            assert answer(merged[id_]) == whole
    assert engine.load().used_pages == 0


def test_grammars_that_end_go_on_and_are_preempted(tiny_chat, monkeypatch):
    engine = engine_for(tiny_chat, kernels=KERNELS)
    prepare = engine.guides.prepare

    def prepare_at_once(request):
        """Otherwise another thread's speed would decide in which step a sequence starts."""
        future = prepare(request)
        future.result()
        return future

    monkeypatch.setattr(engine.guides, "prepare", prepare_at_once)
    requests = [sequence(random_ids(28, i), 24, temperature=1, seed=i) for i in range(3)]
    for request, pattern in zip(requests, ["[0-9]{9}", "(ab|cd )+", "[0-9]{12}"], strict=True):
        request.grammar.regex = pattern
        request.stopping.ignore_eos = pattern.endswith("+")
    outputs, load = check_unchanged(engine, requests, num_pages=3)
    reasons = [output.finish.reason for output in outputs]
    assert reasons == [pb.FINISH_REASON_EOS, pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_EOS]
    assert load.preemptions > 0


def test_adapters_that_take_turns_in_their_slots(tiny, tmp_path):
    folders = {name: save_adapter(tmp_path / name, tiny, seed) for seed, name in enumerate("abc")}
    engine = with_adapters(engine_for(tiny, kernels=KERNELS, max_loras=2), **folders)
    names = ["b", "", "a", "c", "b", "c", "a"]
    requests = [sequence(random_ids(28), 8 + 5 * i, adapter=name) for i, name in enumerate(names)]
    outputs, load = check_unchanged(engine, requests, num_pages=6)
    assert len({output.tokens[0].logprob for output in outputs}) == 4
    assert load.preemptions > 0


@pytest.mark.parametrize("drafts", ["ngrams", "model"])
def test_steps_with_drafts_between_overlapped_ones(tiny, drafts):
    flags = {"draft_model": str(tiny)} if drafts == "model" else {"speculate": 8}
    engine = engine_for(tiny, kernels=KERNELS, **flags)
    requests = [sequence(random_ids(30, i), 70, allowed_token_ids=range(5, 9)) for i in range(3)]
    requests.append(sequence(random_ids(40), 60, **SEEDED))
    _, load = check_unchanged(engine, requests, num_pages=7)
    assert load.preemptions > 0
    assert load.accepted_tokens > 0


def test_across_the_length_at_which_longrope_switches(tmp_path):
    engine = engine_for(save_case(tmp_path, "phi3 longrope"), kernels=KERNELS)
    check_unchanged(engine, [sequence(random_ids(length, length), 12) for length in range(125, 130)])


@pytest.mark.parametrize("task", [pb.TASK_EMBED, pb.TASK_TOKEN_EMBED])
def test_embeddings_of_prompts_that_take_several_steps(tiny, task):
    engine = engine_for(tiny, kernels=KERNELS, task="embed", pooling="mean")
    requests = [pb.Sequence(prompt_ids=random_ids(9 + 20 * i, i), pooling={"task": task}) for i in range(5)]
    outputs, _ = check_unchanged(engine, requests, max_batch_prefill_tokens=23)
    assert all(output.pooled for output in outputs)


def test_on_two_shards(tiny, monkeypatch):
    requests = [*subjects(), sequence(random_ids(40), prompt_from=1)]
    with ranks_for(tiny, 2, kernels=KERNELS) as engine:
        expected = generate(engine, requests)

    def start_overlapping(command, popen=subprocess.Popen, **options):
        if command[:2] == [sys.executable, "-c"]:
            command = [*command[:2], f"{MAKE_OVERLAP}; {command[2]}"]
        return popen(command, **options)

    monkeypatch.setattr(engines.subprocess, "Popen", start_overlapping)
    monkeypatch.setattr(CpuKernels, "overlaps", True)  # from the start, since the ranks must agree on each exchange
    with ranks_for(tiny, 2, kernels=KERNELS) as engine, overlapping(engine):
        engine = replanned(engine, num_pages=6)
        assert list(map(all_of, generate(engine, requests))) == list(map(all_of, expected))
        assert engine.load().preemptions > 0
