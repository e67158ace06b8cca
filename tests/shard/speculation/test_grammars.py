"""Drafts under a grammar: each is drawn under its own mask, and forced tokens need no drafter."""

import json
import random
import threading
from array import array
from concurrent.futures import Future

import pytest

from tests.support.checks import SEEDED
from tests.support.drafts import check_unchanged, ids_of, with_seer, without_drafts
from tests.support.engines import answer, engine_for, generate, random_ids, replanned, sequence
from tests.support.models import save_case
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance import guide, lookahead, masks
from tokenloom_shard.guidance.grammars import Constraint
from tokenloom_shard.speculation.drafts import Drafts
from tokenloom_shard.speculation.ngrams import NgramDrafter
from tokenloom_shard.speculation.speculator import Speculator
from tokenloom_text.tokenizer import Tokenizer

CALL = {
    "type": "object",
    "properties": {
        "name_of_the_city": {"type": "string", "maxLength": 12},
        "unit_of_temperature": {"enum": ["degrees of celsius", "degrees of fahrenheit"]},
        "days_to_look_ahead": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["name_of_the_city", "unit_of_temperature", "days_to_look_ahead"],
    "additionalProperties": False,
}
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs all the way home again"
GRAMMARS = [
    {"json_schema": json.dumps(CALL)},
    {"regex": "([a-z]{1,9}, and so on and so forth; ){3}"},
    {"choices": {"texts": [f"{start} {SENTENCE}" for start in ("Yes.", "No.")]}},
]


def guided(grammar, new=48, **sampling):
    request = sequence(random_ids(27), new, **sampling)
    request.grammar.CopyFrom(pb.Grammar(**grammar))
    return request


def all_kinds():
    return [guided(grammar, **sampling) for grammar in GRAMMARS for sampling in ({}, {"temperature": 1, "seed": 3})]


@pytest.fixture(scope="module")
def twins(tiny_chat):
    return engine_for(tiny_chat, draft_model=str(tiny_chat), speculate=6)


@pytest.fixture(autouse=True)
def no_mask_is_slow(monkeypatch):
    """Whether one is depends on the machine."""
    monkeypatch.setattr(lookahead, "LOOKAHEAD_S", 60)
    monkeypatch.setattr(lookahead, "QUICK_S", 60)


def with_ngrams(engine, **limits):
    engine = replanned(engine, **limits)
    engine.speculator = Speculator(NgramDrafter(), 6, engine.info.limits, "cpu")
    return engine


@pytest.mark.parametrize("overlaps", [False, True])
def test_wrong_and_forbidden_guesses_change_no_answer_when_preempted(twins, monkeypatch, overlaps):
    monkeypatch.setattr(twins.runner.kernels, "overlaps", overlaps)
    letters = guided({"regex": "[a-z ]{900}"}, temperature=1)
    load = check_unchanged(twins, [letters, *all_kinds()], num_pages=7)
    assert load.preemptions and load.drafted_tokens > load.accepted_tokens > 80


def test_a_hybrid_model_and_its_draft_model_undo_only_what_they_can(tmp_path, smol, monkeypatch):
    folder = save_case(tmp_path, "qwen3_5", tokenizer_from=smol)
    engine = engine_for(folder, draft_model=str(folder), speculate=20)
    monkeypatch.setattr(engine.runner.kernels, "overlaps", True)
    for request in (guided(GRAMMARS[0], **SEEDED), guided(GRAMMARS[2])):
        load = check_unchanged(engine, [request], replanned(engine))
        assert load.accepted_tokens == load.drafted_tokens > load.steps


def test_a_draft_model_guesses_under_the_masks(twins):
    for request in (guided(GRAMMARS[0], **SEEDED), guided(GRAMMARS[1], temperature=1)):
        load = check_unchanged(twins, [request], replanned(twins))
        assert load.accepted_tokens == load.drafted_tokens > 2 * load.steps


@pytest.mark.parametrize("overlaps", [False, True])
def test_forced_tokens_need_no_guess(twins, monkeypatch, overlaps):
    monkeypatch.setattr(twins.runner.kernels, "overlaps", overlaps)
    load = check_unchanged(twins, [guided(GRAMMARS[2])], with_ngrams(twins))
    assert load.accepted_tokens == load.drafted_tokens >= 14
    assert load.steps <= 8


def test_a_minimum_length_gives_way_where_the_grammar_ends_among_the_drafts(twins):
    request = guided({"regex": "one two three four five"})
    request.stopping.min_new_tokens = 40
    (output,) = generate(engine := with_ngrams(twins), [request])
    assert output.finish.reason == pb.FINISH_REASON_EOS and engine.load().steps == 2


def test_a_forced_token_that_is_banned_ends_the_sequence_as_without_drafts(twins, tiny_chat):
    request = guided({"regex": SENTENCE})
    whole = ids_of(generate(without_drafts(twins), [request])[0])
    assert Tokenizer(tiny_chat).spelling(whole[3]).endswith("fox")
    request.sampling.bad_words.add(ids=whole[3:4])
    check_unchanged(twins, [request], engine := with_ngrams(twins))
    assert generate(engine, [request])[0].finish.reason == pb.FINISH_REASON_INVALID


@pytest.mark.parametrize("overlaps", [False, True])
def test_late_masks_between_drafts_change_no_answer(twins, monkeypatch, overlaps):
    expected = generate(without_drafts(twins), all_kinds())
    rng = random.Random(0)
    late = []

    def late_at_random(requests):
        masks.advance_constraints(requests)
        for constraint, unread, _ in requests:
            if unread:  # so not if a lookahead has read them
                late.append(constraint)
                constraint.advancing = Future()
                constraint.advancing.set_result(None)

    look_ahead = lookahead.look_ahead
    monkeypatch.setattr(lookahead, "look_ahead", lambda *given: look_ahead(*given) if rng.random() < 0.7 else None)
    monkeypatch.setattr(guide, "advance_constraints", late_at_random)
    monkeypatch.setattr(twins.runner.kernels, "overlaps", overlaps)
    engine = with_seer(twins, expected)
    assert list(map(answer, generate(engine, all_kinds()))) == list(map(answer, expected))
    assert late and engine.load().accepted_tokens


def test_a_slow_grammar_gets_no_drafts_and_stalls_nobody(twins, monkeypatch):
    slow = guided({"regex": SENTENCE})
    (expected,) = generate(without_drafts(twins), [slow])
    permits, advance = threading.Semaphore(0), Constraint.advance

    def advance_when_permitted(constraint, tokens):
        assert not tokens or permits.acquire(timeout=60)
        advance(constraint, tokens)

    monkeypatch.setattr(Constraint, "advance", advance_when_permitted)
    monkeypatch.setattr(masks, "STEP_S", 0)
    monkeypatch.setattr(lookahead, "QUICK_S", 0)
    engine = with_ngrams(twins)
    engine.add("slow", [slow])
    outputs = []
    while not outputs:
        outputs += engine.step().get("slow", [])
    assert len(generate(engine, [sequence([5])])[0].tokens) == 8

    permits.release(100)
    while not outputs[-1].finish.reason:
        outputs += engine.step().get("slow", [])
    assert [token for output in outputs for token in answer(output)] == answer(expected)
    assert not engine.load().drafted_tokens


def test_a_slow_mask_among_the_drafts_stops_them_for_a_while(twins, monkeypatch):
    def start(num_read, left_s):
        return lookahead.look_ahead(state, array("i", whole[:num_read]), 0, lookahead.MaskBudget(left_s))

    request = guided({"regex": SENTENCE})
    whole = ids_of(generate(without_drafts(twins), [request])[0])
    state = twins.guides.prepare(request).result()
    assert start(0, left_s=0) is None

    def advance_in_a_minute(budget, constraint, tokens):
        constraint.advance(tokens)
        budget.left_s -= 60
        return 60

    monkeypatch.setattr(lookahead.MaskBudget, "advance", advance_in_a_minute)
    monkeypatch.setattr(lookahead, "REPAID_S", 12)
    assert list(Drafts(6, 0, start(0, left_s=1)).tokens) == whole[:1]
    assert start(4, left_s=1) is None
    assert start(5, left_s=1)
