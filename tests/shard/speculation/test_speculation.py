"""Drafts make steps fewer, and change no token and no logprob."""

import json
import math
import shutil
from array import array

import grpc
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shard.model.test_families import with_image
from tests.shard.rpc.test_ports import NO_PROXY, PORTS, Client, addresses
from tests.support.checks import SEEDED, check_same_answer
from tests.support.drafts import check_unchanged, ids_of, with_seer, without_drafts
from tests.support.engines import (
    engine_for,
    generate,
    random_ids,
    ranks_for,
    replanned,
    sequence,
    with_adapters,
)
from tests.support.models import save_adapter, save_case, save_tiny
from tests.support.server import Server
from tokenloom_proto.errors import StartupError
from tokenloom_proto.tgi import generate_pb2 as tgi
from tokenloom_proto.tgi.generate_pb2_grpc import TextGenerationServiceStub
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.speculation import draft_model
from tokenloom_shard.speculation.acceptance import AcceptanceRate
from tokenloom_shard.speculation.ngrams import NgramMatch
from tokenloom_shard.startup import sizing


@pytest.fixture(scope="module")
def plain(tiny):
    return engine_for(tiny, dtype="bfloat16")


@pytest.fixture(scope="module")
def twins(tiny):
    """A model that drafts for itself, so that a miss shows a fault."""
    return engine_for(tiny, draft_model=str(tiny))


OPTIONS = {
    "temperature": st.sampled_from([0.3, 1]),
    "top_k": st.just(9),
    "top_p": st.just(0.8),
    "typical_p": st.just(0.7),
    "repetition_penalty": st.sampled_from([0.6, 1.5]),
    "repeat_last_n": st.sampled_from([1, 4, 50]),
    "frequency_penalty": st.sampled_from([-0.3, 1]),
    "presence_penalty": st.just(0.5),
    "share_penalty": st.just(2),
    "logit_bias": st.just({7: 4, 8: 4}),
    "watermark": st.just({"gamma": 0.5, "delta": 2}),
    "allowed_token_ids": st.just(range(5, 12)),
    "bad_words": st.just([{"ids": [7, 7]}, {"ids": [8, 7, 8]}, {"ids": [9]}]),
}


@st.composite
def any_request(draw):
    prompt, options = random_ids(draw(st.integers(1, 70))), draw(st.fixed_dictionaries({}, optional=OPTIONS))
    request = sequence(prompt, 12 + draw(st.integers(0, 30)), seed=draw(st.integers(0, 9)), **options)
    request.logprobs.stage = draw(st.sampled_from(pb.LogprobStage.values()))
    request.stopping.min_new_tokens = draw(st.integers(0, 12))
    request.stopping.stop_token_ids.extend(draw(st.sampled_from([[], [8], range(0, 300, 9)])))
    return request


@settings(max_examples=25)
@given(st.lists(any_request(), min_size=1, max_size=3), st.sampled_from([4, 99]))
def test_any_options_give_the_same_answer(plain, requests, pages):
    check_unchanged(plain, requests, num_pages=pages)


@pytest.mark.parametrize("drafts", ["ngrams", "model"])
def test_alone_crowded_cached_chunked_and_preempted(tiny, twins, drafts):
    engine = twins if drafts == "model" else engine_for(tiny, speculate=8)
    check_same_answer(engine)
    requests = [sequence(random_ids(30, i), 90, allowed_token_ids=range(5, 9)) for i in range(3)]
    load = check_unchanged(engine, requests, replanned(engine, num_pages=7))
    assert load.preemptions and 0 < load.accepted_tokens <= load.drafted_tokens


def test_a_later_prompt_finds_no_rejected_keys_in_the_prefix_cache(plain):
    first = sequence(random_ids(9), 130)
    expected = generate(without_drafts(plain), [first])
    engine = with_seer(plain, expected)
    generate(engine, [first])
    assert engine.load().drafted_tokens > engine.load().accepted_tokens > 50
    engine.speculator, later = None, sequence([*first.prompt_ids, *ids_of(expected[0])])
    assert check_unchanged(plain, [later], engine).prefix_hit_tokens == 128


def test_drafts_stay_within_the_allowance(twins):
    engine, request = replanned(twins), sequence(random_ids(9), 50)
    request.allowance = 8
    engine.add("test", [request])
    counts = [len(output.tokens) for _ in range(9) for output in engine.step().get("test", [])]
    assert len(counts) < sum(counts) == 8


def test_a_draft_model_draws_as_the_sequence_does_from_cached_and_chunked_prompts(twins):
    engine = replanned(twins)
    for seed in (1, 2):
        requests = [sequence([*random_ids(600), i], 60, **SEEDED | {"seed": seed}) for i in (5, 6)]
        load = check_unchanged(twins, requests, engine)
    assert load.accepted_tokens == load.drafted_tokens > 120


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_hybrid_draft_model_keeps_its_state_right(tmp_path, monkeypatch, overlaps):
    """It drafts for itself, so a miss shows a fault. The second round starts from its snapshots."""
    twins = engine_for(save_case(tmp_path, "qwen3_5"), draft_model=str(tmp_path), speculate=20)
    monkeypatch.setattr(twins.runner.kernels, "overlaps", overlaps)
    engine = replanned(twins)
    for seed in (1, 2):
        requests = [sequence([*random_ids(300), i], 70, **SEEDED | {"seed": seed}) for i in (5, 6)]
        load = check_unchanged(twins, requests, engine)
    assert load.accepted_tokens == load.drafted_tokens > 140
    assert not engine.speculator.drafter._cache.usage().used_pages


def test_a_hybrid_draft_model_undoes_the_drafts_that_missed(tmp_path, monkeypatch):
    """Every guess must be the one that it makes from the whole text, even when its pages run out."""
    draft = save_case(tmp_path / "draft", "qwen3_5", seed=1)
    alone = engine_for(draft)
    engine = engine_for(save_case(tmp_path / "model", "qwen3_5"), draft_model=str(draft), max_batch_total_tokens=400)
    monkeypatch.setattr(AcceptanceRate, "num_likely", lambda _, length, most, least_chance: most)
    guessed = []
    draw_guesses = draft_model.draw_guesses

    def draw_and_note(kernels, sampler, logits, wanted):
        for row, (drafted_for, drafts) in zip(logits, wanted.items(), strict=True):
            guessed.append((list(drafted_for.transcript.tokens + drafts.tokens), row.log_softmax(0).max().item()))
        return draw_guesses(kernels, sampler, logits, wanted)

    monkeypatch.setattr(draft_model, "draw_guesses", draw_and_note)
    requests = [sequence(random_ids(20 + 30 * i, i), 45, temperature=1, allowed_token_ids=[5, 6]) for i in range(3)]
    load = check_unchanged(engine, requests, engine)
    assert load.drafted_tokens > load.accepted_tokens > 20
    for tokens, logprob in guessed[::5]:
        assert generate(alone, [sequence(tokens, 1)])[0].tokens[0].logprob == pytest.approx(logprob, abs=1e-5)


def test_it_backs_off_from_a_draft_model_that_misses(tiny, tmp_path):
    engine = engine_for(tiny, draft_model=str(save_tiny(tmp_path, seed=1, max_position_embeddings=256)))
    assert 0 < check_unchanged(engine, [sequence(random_ids(9), 300)], engine).drafted_tokens < 20
    assert engine.info.fingerprint == engine_for(tiny).info.fingerprint


def test_ngram_drafts_follow_their_acceptance_and_stop_in_a_large_batch(tiny):
    def load_of(count, ids):
        requests = [sequence([5, 6], 200, temperature=9, seed=i, allowed_token_ids=ids) for i in range(count)]
        generate(fresh := replanned(engine), requests)
        return fresh.load()

    engine = engine_for(tiny, speculate=8)
    assert load_of(1, [7]).steps < 40
    assert load_of(1, range(5, 17)).drafted_tokens < 30
    assert load_of(30, [7]).drafted_tokens == 0


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=9), max_size=12))
def test_an_ngram_match_is_true_and_none_is_missed(pieces):
    match, tokens = NgramMatch(), array("i")
    for piece in pieces:
        tokens.extend(piece)
        match.read(tokens)
        assert bool(match.length) == any(tokens[i : i + 2] == tokens[-2:] for i in range(len(tokens) - 2))
        if match.length:
            assert match.source < len(tokens)
            assert tokens[match.source - match.length : match.source] == tokens[-match.length :]


def test_a_wrong_draft_that_makes_nan_harms_nobody(tiny):
    engine, request = engine_for(tiny, kernels="torch"), sequence(random_ids(9), 30, logit_bias={5: -100})
    engine.runner.network.embedding.data[5] = math.nan
    expected = generate(engine, [request])
    drafting = with_seer(engine, expected)
    assert len(ids_of(expected[0])) == 30 and ids_of(generate(drafting, [request])[0]) == ids_of(expected[0])
    assert drafting.load().drafted_tokens > drafting.load().accepted_tokens


def test_across_the_length_at_which_longrope_switches(tmp_path):
    engine = engine_for(save_case(tmp_path, "phi3 longrope"))
    for length in range(117, 129):
        assert check_unchanged(engine, [sequence(random_ids(length), 24)]).accepted_tokens


def test_after_an_image(tmp_path):
    engine = engine_for(save_case(tmp_path, "qwen2_vl"), draft_model=str(tmp_path))
    offsets = np.indices((2, 3, 4)).reshape(3, -1).T.flatten()
    request = with_image(random_ids(50), 10, torch.randn(24, 48), offsets=offsets)
    request.stopping.max_new_tokens, request.sampling.repetition_penalty = 40, 1.3
    assert check_unchanged(engine, [request]).accepted_tokens
    assert check_unchanged(engine, [request], engine).drafted_tokens


def test_with_adapters_and_hidden_states(tiny, tmp_path):
    pytest.importorskip("peft")
    engine = with_adapters(engine_for(tiny, max_loras=1, draft_model=str(tiny)), a=save_adapter(tmp_path, tiny))
    requests = [sequence(random_ids(9), 30, adapter=name) for name in ("a", "", "a")]
    requests[2].hidden_states = True
    assert check_unchanged(engine, requests).accepted_tokens
    assert check_unchanged(engine, requests[:2], engine).accepted_tokens


def test_on_two_shards(tiny):
    with ranks_for(tiny, 2, draft_model=str(tiny)) as engine:
        assert (
            check_unchanged(engine, [sequence(random_ids(9), 30, prompt_from=1, **SEEDED)], engine).accepted_tokens > 9
        )


def test_with_a_model_that_transformers_runs(tiny):
    engine, request = engine_for(tiny, model_impl="transformers", draft_model=str(tiny)), sequence(random_ids(9), 30)
    assert ids_of(generate(engine, [request])[0]) == ids_of(generate(without_drafts(engine), [request])[0])
    assert engine.load().accepted_tokens > 9


def test_the_draft_models_pages_count_against_memory(plain):
    network, flags = plain.runner.network, ShardSettings()
    alone, both = (sizing.choose_limits(network, flags, 400 * network.page_bytes, draft) for draft in (None, network))
    assert alone.num_pages == 2 * both.num_pages == 200


def test_what_cannot_speculate_or_draft_is_refused(tiny, tiny_chat, tmp_path):
    bloom, other = save_tiny(tmp_path / "bloom", "bloom"), shutil.copytree(tiny_chat, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for folder, flags, words in [
        (tiny, {"task": "embed"}, "--speculate needs a model that generates"),
        (bloom, {}, "--speculate needs the paged cache"),
        (tiny, {"draft_model": str(bloom)}, "--draft-model must be one that tokenloom's own decoder runs"),
        (tiny, {"draft_model": str(tmp_path)}, "--draft-model cannot be used.*config.json"),
        (tiny, {"draft_model": str(tiny_chat)}, "49152 tokens, not 301"),
        (tiny_chat, {"draft_model": str(other)}, "is 'b', not 'a'"),
    ]:
        with pytest.raises(StartupError, match=words):
            engine_for(folder, speculate=2, **flags)


def test_over_http_and_tgis_service(tiny_chat):
    def by_http(**fields):
        reply = server.post("/v1/completions", prompt="Hi", temperature=0, max_tokens=40, **fields)
        return reply.json()["choices"][0]["text"]

    with Server(tiny_chat, *PORTS, "--draft-model", tiny_chat) as server:
        text = by_http()
        assert by_http(guided_regex="(?s).*") == text
        assert by_http(stop=[stop := text[30:36]]) == text[: text.index(stop)]
        with grpc.insecure_channel(addresses(server)[1], NO_PROXY) as channel:
            stub, request = (
                TextGenerationServiceStub(channel),
                {"inputs": "Hi", "stopping_parameters": {"max_new_tokens": 40}},
            )
            steps = [stub.Prefill(tgi.PrefillRequest(batch={"id": 1, "requests": [request]}))]
            while steps[-1].HasField("batch"):
                steps.append(stub.Decode(tgi.DecodeRequest(batches=[steps[-1].batch])))
        assert [len(step.generations[0].tokens.ids) for step in steps] == [1] * 40
        assert steps[-1].generations[0].generated_text.text == text
        with Client(addresses(server)[0]) as client:
            assert client.info().load.accepted_tokens > 30
