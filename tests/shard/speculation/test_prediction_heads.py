"""Drafts from a checkpoint's own head: its logits are those of the plain version, and no answer changes."""

import logging
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.shard.engine.test_recurrent_state import generate_apart
from tests.shard.model.test_families import with_image
from tests.support.checks import SEEDED, check_same_answer
from tests.support.drafts import check_unchanged, ids_of
from tests.support.engines import (
    answer,
    engine_for,
    generate,
    random_ids,
    ranks_for_each,
    replanned,
    sequence,
    with_adapters,
)
from tests.support.heads import KINDS, QWEN, ModelWithHead
from tests.support.interpreter import prepare_interpreter
from tests.support.models import save_adapter, save_case, save_tiny
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.speculation import head
from tokenloom_shard.speculation.acceptance import AcceptanceRate

ON = {"prediction_head": True, "speculate": 3}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models = {}

    def save(case):
        if case not in models:
            models[case] = ModelWithHead(tmp_path_factory.mktemp(case), case)
        return models[case]

    return save


@pytest.fixture
def guesses(monkeypatch):
    """Lists the tokens, the drafts and the logits of each guess. A random head is asked however often it misses."""
    seen = []
    draw_guesses = head.draw_guesses

    def draw_and_note(kernels, sampler, logits, wanted):
        for row, (drafted_for, drafts) in zip(logits, wanted.items(), strict=True):
            seen.append((list(drafted_for.transcript.tokens), list(drafts.tokens), row.to("cpu", copy=True)))
        return draw_guesses(kernels, sampler, logits, wanted)

    monkeypatch.setattr(head, "draw_guesses", draw_and_note)
    monkeypatch.setattr(AcceptanceRate, "num_likely", lambda _, length, most, least_chance: most)
    return seen


def check_guesses(model, guesses, most=5):
    """Check some from first to last, and forget them all."""
    assert {len(drafts) for _, drafts, _ in guesses} >= {2}
    for tokens, drafts, logits in [*guesses[:3], *guesses[:2:-1][:: max(1, len(guesses) // most)]]:
        torch.testing.assert_close(logits, model.logits(tokens, drafts), atol=1e-3, rtol=0)
    guesses.clear()


def two_requests(new=7):
    """With few tokens to choose from, even a random head is often right."""
    return [sequence(random_ids(length, length), new, allowed_token_ids=[5, 6]) for length in (3, 70)]


@pytest.mark.parametrize("case", KINDS)
def test_logits_are_those_of_the_plain_version_and_answers_are_as_without(saved, guesses, case):
    model = saved(case)
    engine = engine_for(model.folder, max_batch_prefill_tokens=29, **ON)
    outputs = generate(engine, two_requests(12))
    check_guesses(model, guesses)
    assert engine.load().drafted_tokens > engine.load().accepted_tokens > 0
    assert list(map(answer, outputs)) == list(map(answer, generate(engine_for(model.folder), two_requests(12))))


def test_on_two_shards(saved, guesses):
    with ranks_for_each(2) as load:
        for model in map(saved, ["qwen3_next", "deepseek_v3", "glm4_moe"]):
            engine = load(model.folder, max_batch_prefill_tokens=29, **ON)
            check_unchanged(engine, two_requests(), engine)
            check_guesses(model, guesses, most=2)


@pytest.mark.parametrize("overlaps", [False, True])
def test_its_cache_is_right_after_a_prefix_hit_and_a_preemption(saved, guesses, monkeypatch, overlaps):
    model = saved("qwen3_5")
    engine = engine_for(model.folder, **ON)
    monkeypatch.setattr(engine.runner.kernels, "overlaps", overlaps)
    prompt = random_ids(60)
    (first,) = generate(engine, [sequence(prompt, 45, allowed_token_ids=[5, 6])])
    guesses.clear()
    (later,) = generate(engine, [sequence([*prompt, *ids_of(first), 7, 8], 6)])
    assert later.cached_tokens == 96
    check_guesses(model, guesses)

    tight = replanned(engine, num_pages=4 + 2 * engine.info.limits.state_pages)
    generate(tight, [sequence(random_ids(40, seed), 40, allowed_token_ids=[5, 6]) for seed in (1, 2)])
    assert tight.load().preemptions
    check_guesses(model, guesses)


@pytest.mark.parametrize(
    ("case", "settings"), [("qwen3_5", {"dtype": "bfloat16"}), ("deepseek_v3", {"quantize": "int8"})]
)
def test_alone_crowded_cached_chunked_and_preempted(saved, guesses, case, settings):
    check_same_answer(engine_for(saved(case).folder, **ON | settings))
    assert guesses


def test_beside_images_adapters_scores_and_hidden_states(saved, guesses, tmp_path):
    def requests():
        offsets = np.indices((1, 3, 4)).reshape(3, -1).T.flatten()
        image = with_image(random_ids(50), 10, torch.arange(12.0 * 54).view(12, 54).sin(), offsets=offsets)
        image.stopping.max_new_tokens = 8
        made = [image, sequence(random_ids(9), adapter="a"), sequence(random_ids(40), prompt_from=7)]
        made += [sequence(random_ids(33), 0, prompt_from=1), sequence(random_ids(20))]
        made[-1].hidden_states = True
        return made

    pytest.importorskip("peft")
    folder = saved("qwen3_5").folder
    adapter = save_adapter(tmp_path, folder, target_modules=["q_proj", "down_proj"])
    settings = {"max_loras": 1, "max_batch_prefill_tokens": 16}
    engines = [with_adapters(engine_for(folder, **settings | each), a=adapter) for each in ({}, ON)]
    for theirs, ours in zip(*(generate(engine, requests()) for engine in engines), strict=True):
        assert ours == theirs and ours.finish.reason == pb.FINISH_REASON_LENGTH
    assert {len(tokens) for tokens, _, _ in guesses} >= {10, 41, 51}


def test_under_a_grammar_it_reads_the_forced_tokens_between_its_guesses(tmp_path, smol, guesses):
    model = ModelWithHead(tmp_path, "qwen3_5", tokenizer_from=smol)
    request = sequence(random_ids(9), 20, temperature=1)
    request.grammar.regex = "((cat|dog), and a (cow|hen); ){9}"
    engine = engine_for(model.folder, prediction_head=True, speculate=8)
    assert check_unchanged(engine, [request], engine).accepted_tokens > 5
    tokens, drafts, logits = max(guesses, key=lambda guess: len(guess[1]))
    assert len(drafts) > sum(guess[0] == tokens for guess in guesses)
    torch.testing.assert_close(logits, model.logits(tokens, drafts), atol=1e-3, rtol=0)


def test_a_head_that_is_built_to_be_right_gets_its_drafts_accepted(tmp_path):
    """The head is the model's one layer, on the embedding alone. It differs only in not seeing the first token."""
    save_case(tmp_path, "qwen3_5", **QWEN.alone)
    tensors = load_file(tmp_path / "model.safetensors")
    prefix = "model.language_model."
    table = tensors[f"{prefix}embed_tokens.weight"]
    table /= table.pow(2).mean(1, keepdim=True).sqrt()  # which the head's norm then leaves as it is
    width = table.shape[1]
    for name in list(tensors):
        if name.startswith((f"{prefix}layers.", f"{prefix}norm.")):
            tensors[name.replace(prefix, "mtp.")] = tensors[name].clone()
    tensors["mtp.fc.weight"] = torch.eye(width, 2 * width)
    tensors |= {f"mtp.pre_fc_norm_{part}.weight": torch.zeros(width) for part in ("embedding", "hidden")}
    save_file(tensors, tmp_path / "model.safetensors")

    engine = engine_for(tmp_path, prediction_head=True)
    for sampling in ({}, SEEDED):
        load = check_unchanged(engine, [sequence(random_ids(600), 60, **sampling)], replanned(engine))
        assert load.accepted_tokens > max(25, 0.8 * load.drafted_tokens)


def test_it_is_reloaded_with_the_weights(saved, guesses, tmp_path):
    engine = engine_for(saved("glm4_moe").folder, **ON)
    new = ModelWithHead(tmp_path / "new", "glm4_moe", seed=1)
    assert engine.update_weights(str(new.folder)) == engine_for(new.folder, **ON).info.fingerprint
    generate(engine, two_requests())
    check_guesses(new, guesses, most=2)
    with pytest.raises(InvalidRequest, match=r"has no tensor .*enorm"):
        engine.update_weights(str(save_case(tmp_path / "bare", "glm4_moe")))


def test_it_counts_against_memory_and_in_the_fingerprint(saved):
    folder = saved("qwen3_5").folder
    plain, drafting = engine_for(folder), engine_for(folder, **ON)
    stored = load_file(folder / "model.safetensors")
    in_head = sum(tensor.numel() for name, tensor in stored.items() if name.startswith("mtp.") and tensor.dim() == 2)
    networks = plain.runner.network, drafting.runner.network
    assert networks[1].blueprint.num_parameters == networks[0].blueprint.num_parameters + in_head
    assert networks[1].page_bytes > networks[0].page_bytes
    assert drafting.info.fingerprint != plain.info.fingerprint


def test_its_cache_comes_from_a_prefill_group(saved, guesses):
    model = saved("qwen3_5")
    prefill, decode = (engine_for(model.folder, role=role, **ON) for role in ("prefill", "decode"))
    assert prefill.info.fingerprint == decode.info.fingerprint and not prefill.speculator
    generate_apart(prefill, decode, sequence(random_ids(70), 8))
    assert decode.load().computed_tokens < 30
    check_guesses(model, guesses)


@pytest.mark.slow
def test_on_the_gpus_padded_and_overlapped_steps(saved, guesses, monkeypatch):
    prepare_interpreter()
    monkeypatch.setattr("tokenloom_shard.kernels.selection.check_kernels", lambda *_: True)  # it takes long there
    model = saved("glm4_moe")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engine = engine_for(model.folder, device=device, kernels="triton", max_batch_size=3, **ON)
    generate(engine, [sequence(random_ids(5), 60 if device == "cuda" else 6, top=1, allowed_token_ids=[5])])
    assert engine.load().accepted_tokens >= 3
    check_guesses(model, guesses)


def test_a_start_that_can_have_no_head_says_why_and_goes_on(saved, tiny, tmp_path, caplog):
    with_head = shutil.copytree(saved("qwen3_5").folder, tmp_path / "draft")
    for folder, settings, reason, drafts in [
        (tiny, {"speculate": None}, "no prediction head for a llama", False),
        (tiny, {"task": "embed"}, "the task is embed", False),
        (save_case(tmp_path / "bare", "qwen3_5"), {}, "has no tensor mtp.fc.weight", True),
        (save_tiny(tmp_path / "bloom", "bloom"), {}, "transformers runs this model", False),
        (with_head, {"draft_model": str(with_head)}, "--draft-model is given too", True),
    ]:
        with caplog.at_level(logging.WARNING):
            engine = engine_for(folder, **ON | settings)
        assert reason in caplog.text
        assert not engine.runner.head and bool(engine.speculator) == drafts
