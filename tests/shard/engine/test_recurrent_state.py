"""A model with recurrent layers in the engine: its snapshots, and all that undoes, repeats or moves its state."""

import math

import pytest

from tests.shard.engine.test_overlap import overlapping
from tests.shard.engine.test_sliding_windows import spoil_unheld_frames
from tests.support.checks import SEEDED, check_same_answer
from tests.support.drafts import check_unchanged, ids_of, with_seer, without_drafts
from tests.support.engines import DEFAULTS, answer, engine_for, generate, random_ids, ranks_for, replanned, sequence
from tests.support.models import save_case
from tokenloom_proto.errors import StartupError
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance import masks
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.runner.warm_up import warm_up
from tokenloom_shard.scheduler.cache_layout import CacheGroup, CacheLayout
from tokenloom_shard.scheduler.cache_specs import FullContext
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup import dry_run, sizing


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.fixture(scope="module")
def drafting(folder):
    return engine_for(folder, speculate=6, dtype="bfloat16")


@pytest.fixture
def engine(drafting):
    return without_drafts(drafting)


def cold_answers(engine, requests):
    return list(map(answer, generate(replanned(engine, prefix_caching=False), requests)))


def requests():
    shared = random_ids(100)
    return [
        sequence([*shared, *random_ids(40, 1)], 50),
        sequence([*shared, *random_ids(28, 2)], 40, **SEEDED),
        sequence(random_ids(1), 70, allowed_token_ids=range(5, 9)),
        sequence(random_ids(64, 3), 5, prompt_from=40),
    ]


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_each_turn_of_a_chat_computes_what_changed_and_at_most_64_tokens(engine, drops_reasoning):
    opening = [7, 8, 9]  # of the reasoning, which such a template adds to the last turn alone
    unchanged = []
    changed = random_ids(90)
    for turn in range(10):
        prompt = unchanged + changed + opening
        request = sequence(prompt, 4 + 17 * turn % 45)
        before = engine.load().computed_tokens
        [output] = generate(engine, [request])
        computed_of_prompt = engine.load().computed_tokens - before - (len(output.tokens) - 1)
        assert computed_of_prompt <= len(prompt) - len(unchanged) + 64

        changed = random_ids(5 + 13 * turn % 30, turn + 1)
        if drops_reasoning:
            unchanged = prompt[: -len(opening)]
            changed = ids_of(output)[-3:] + changed
        else:
            unchanged = prompt + ids_of(output)
    assert [answer(output)] == cold_answers(engine, [request])


@pytest.mark.parametrize("arrive_together", [False, True])
def test_eight_clients_compute_their_system_prompt_at_most_twice(engine, arrive_together):
    system = random_ids(10 * PAGE_SIZE)
    clients = [sequence(system + random_ids(70, client + 1), 2) for client in range(8)]
    outputs = generate(engine, clients) if arrive_together else [generate(engine, [each])[0] for each in clients]
    assert engine.load().computed_tokens <= 2 * len(system) + 8 * (70 + 1)
    assert list(map(answer, outputs[-2:])) == cold_answers(engine, clients[-2:])


def test_overlapping_steps_change_nothing(engine):
    expected = cold_answers(engine, requests())
    with overlapping(engine):
        check_same_answer(engine)
        tight = replanned(engine, num_pages=7 + 2 * engine.info.limits.state_pages, max_batch_prefill_tokens=45)
        assert list(map(answer, generate(tight, requests()))) == expected
    assert tight.load().preemptions > 0
    assert tight.load().used_pages == 0


def test_nothing_is_read_from_a_frame_that_nobody_holds_or_that_the_warm_up_wrote(engine):
    expected = cold_answers(engine, requests())
    warm_up(engine.runner, engine.info.limits, most_draws=256)
    small = replanned(engine, num_pages=12 + 6 * engine.info.limits.state_pages)
    assert list(map(answer, generate(spoil_unheld_frames(small), requests()))) == expected


def test_rejected_drafts_are_undone_and_leave_snapshots_that_are_right(engine):
    expected = generate(replanned(engine), requests())
    seer = with_seer(engine, expected)
    load = check_unchanged(engine, requests(), seer)
    assert load.drafted_tokens > load.accepted_tokens > 60

    seer.speculator = None
    next_turn = sequence([*requests()[0].prompt_ids, *ids_of(expected[0]), 5])
    [output] = generate(seer, [next_turn])
    assert output.cached_tokens == 160
    assert [answer(output)] == cold_answers(engine, [next_turn])


def test_it_can_be_the_draft_model(folder):
    engine = engine_for(folder, draft_model=str(folder))
    plain = engine_for(folder)
    for request in requests():  # one by one, since it drafts little for a batch
        load = check_unchanged(plain, [request], engine)
    assert load.accepted_tokens == load.drafted_tokens > 60  # so its own state is right too


def test_late_masks_change_nothing(tmp_path, smol, monkeypatch):
    engine = engine_for(save_case(tmp_path, "qwen3_5", tokenizer_from=smol))
    request = sequence(random_ids(50), 40, **SEEDED)
    request.grammar.regex = "([a-z]{3} ){40}"
    expected = cold_answers(engine, [request])

    monkeypatch.setattr(masks, "STEP_S", 0)
    late = replanned(engine)
    with overlapping(late):
        assert list(map(answer, generate(late, [request]))) == expected
    assert late.load().computed_tokens > 50 + 39  # some were repeated
    assert late.load().prefix_hit_tokens == 0  # and none by starting over


class DirectLink:
    """Stands in for the network between a prefill group and a decode group."""

    def __init__(self, *engines):
        for engine in engines:
            engine.transfers.connect(self)

    def check(self, transfer):
        pass

    def offer(self, export, first):
        self.offered = (export, first)

    def pull(self, import_):
        self.import_ = import_


def generate_apart(prefill, decode, request):
    """Give the decode group's output, and the messages that carried the prompt."""
    link = DirectLink(prefill, decode)
    link.offered = None
    request.transfer.room = "room"
    prefill.add("test", [request])
    while not link.offered:
        prefill.step()
    export, first = link.offered

    request.transfer.source = "prefill"
    decode.add("test", [request])
    assert decode.transfers.accept_first(link.import_, first)
    outputs = decode.step()["test"]
    first_page, _ = link.import_.reserved.result(timeout=0)
    num_messages = prefill.transfers.start_sending(export, first_page)
    messages = [prefill.transfers.read(export, prefill.info.fingerprint) for _ in range(num_messages)]
    for message in messages:
        decode.transfers.write(link.import_, message)
    decode.transfers.settle(link.import_, "")
    prefill.transfers.let_go(export)

    merged = pb.Output()
    while not merged.finish.reason:
        for output in outputs:
            merged.MergeFrom(output)
        outputs = decode.step().get("test", [])
    return merged, messages


def test_a_state_goes_from_a_prefill_group_to_a_decode_group_that_drafts(folder, drafting):
    prefill = engine_for(folder, role="prefill", dtype="bfloat16")
    decode = replanned(drafting)
    assert prefill.info.fingerprint == decode.info.fingerprint
    assert prefill.runner.cache.layout.replay_room < decode.runner.cache.layout.replay_room

    for length in (1, 32, 33, 100, 100, 128):
        request = sequence(random_ids(length), 20, allowed_token_ids=range(5, 8))
        expected = cold_answers(without_drafts(decode), [request])
        output, _ = generate_apart(prefill, decode, request)
        assert [answer(output)] == expected
    load = decode.load()
    assert load.computed_tokens == 6 * 19 + load.drafted_tokens - load.accepted_tokens  # so none of a prompt
    assert load.accepted_tokens > 0


def test_a_transfer_carries_nothing_that_others_left_in_its_frames(engine):
    def messages_after(junk):
        prefill = replanned(engine, num_pages=40)
        for tensor in engine.runner.cache.tensors:
            tensor.fill_(junk)
        return generate_apart(prefill, replanned(engine), sequence(random_ids(9), 2))[1]

    assert messages_after(1.5) == messages_after(math.nan)


def test_on_two_shards_with_unequal_states(folder):
    with ranks_for(folder, 2, speculate=4) as engine:
        engine = without_drafts(engine)
        check_same_answer(engine)
        request = sequence(random_ids(70), 5)
        expected = cold_answers(engine, [request])
        output, _ = generate_apart(replanned(engine), replanned(engine), request)
        assert [answer(output)] == expected


def test_doctor_foresees_the_limits_of_a_start(folder, drafting):
    settings = ShardSettings(**DEFAULTS, speculate=6, dtype="bfloat16")
    plan = dry_run.plan_without_weights(folder, settings, Placement(), Device())
    needs = dry_run.native_cache_needs(plan, plan.config, drafting.runner.kernels)
    limits, _ = dry_run.estimate_limits(plan, plan.config, needs, plan.check_weights_fit())
    assert limits == drafting.info.limits
    assert limits.num_pages * needs.page_bytes[0] == sum(tensor.nbytes for tensor in drafting.runner.cache.tensors)


def sized(fitting_pages, **flags):
    limits = pb.Limits(max_total_tokens=flags.get("max_total_tokens", 8192), max_batch_size=128)
    layout = CacheLayout([CacheGroup(FullContext(), 1)], [], 64, [], state_frames=49, input_frames=1)
    sizing.size_cache(limits, layout, fitting_pages, ShardSettings(**flags), Device())
    return limits.num_pages, limits.max_total_tokens, limits.max_batch_size


def test_the_limits_leave_room_for_states():
    assert sized(400) == (225, 175 * PAGE_SIZE, 4)
    assert sized(104) == (77, 27 * PAGE_SIZE, 1)
    assert sized(400, max_total_tokens=8192) == (256 + 50, 8192, 6)
    assert sized(10**6, max_batch_total_tokens=4096) == (128 + 8 * 50, 4096, 10)
    assert sized(200, max_batch_total_tokens=4096) == (128 + 50, 4096, 3)
    with pytest.raises(StartupError, match="needs 9792 tokens, of which a sequence's recurrent state takes 1600"):
        sized(300, max_total_tokens=8192)
