"""Each family of our decoder, on a small random checkpoint that transformers wrote, against transformers."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checks import (
    check_against_peft,
    check_against_transformers,
    check_constants_are_whole,
    check_same_answer,
)
from tests.support.engines import (
    FLOAT_KERNELS,
    answer,
    engine_for,
    generate,
    random_ids,
    ranks_for_each,
    replanned,
    sequence,
    with_adapters,
)
from tests.support.models import CASES, edit_json, oracle, oracle_logprobs, save_adapter, save_case
from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.checkpoint.config_keys import HARMLESS
from tokenloom_shard.checkpoint.families import COMMON_KEYS, FAMILIES


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_case(tmp_path_factory.mktemp("case"), name) for name in CASES}


@pytest.fixture(scope="module")
def on_two_ranks():
    with ranks_for_each(2) as load:
        yield load


@pytest.mark.parametrize("name", CASES)
def test_logits_match_through_prefill_and_decode_on_one_and_two_shards(folders, on_two_ranks, name):
    """290 tokens are past every window, past longrope's switch, and more than one chunk and one block of keys."""
    for kernels in [FLOAT_KERNELS[0], "torch"]:
        engine = engine_for(folders[name], kernels=kernels, dtype="float32")
        assert (engine.info.kernels, engine.info.model_impl) == (kernels, "tokenloom")
        check_against_transformers(engine, folders[name], lengths=(290, 35))
    check_against_transformers(on_two_ranks(folders[name], dtype="float32"), folders[name], lengths=(290, 35))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_answer_is_the_same_whatever_the_load(folders, name, dtype):
    engine = engine_for(folders[name], dtype=dtype)
    assert engine.info.batch_invariant
    check_same_answer(engine)
    check_constants_are_whole(engine.runner.network)


def test_longrope_changes_its_frequencies_as_the_text_grows(folders):
    folder, prompt = folders["phi3 longrope"], random_ids(122)
    engine, model = engine_for(folder), oracle(folder)
    outputs = [generate(engine, [sequence(prompt, 12)])[0] for _ in range(2)]
    assert answer(outputs[0]) == answer(outputs[1]) and outputs[1].cached_tokens == 96
    for token in outputs[0].tokens:
        assert token.logprob == pytest.approx(oracle_logprobs(model, prompt)[-1, token.id].item(), abs=1e-3)
        prompt.append(token.id)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("phi3 longrope", "all-linear"),
        ("qwen3_moe", ["q_proj", "o_proj"]),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]),
        ("gemma4 like E2B", "all-linear"),
        ("gemma4 like 26B-A4B", r".*(self_attn|mlp)\.\w+_proj"),
    ],
)
def test_adapters_act_on_fused_layers_and_beside_experts(folders, on_two_ranks, tmp_path, name, targets):
    adapters = {"a": save_adapter(tmp_path, folders[name], target_modules=targets)}
    check_against_peft(with_adapters(on_two_ranks(folders[name], max_loras=1), **adapters), folders[name], adapters)


@pytest.mark.parametrize("name", ["gemma3", "mixtral", "gemma4 like E2B", "gemma4 like 26B-A4B"])
def test_new_weights_replace_every_old_one(folders, tmp_path, name):
    engine = engine_for(folders[name])
    engine.update_weights(str(save_case(tmp_path, name, seed=1)))
    check_against_transformers(engine, tmp_path, lengths=(50,))


def test_tied_weights_are_not_replaced_by_two_tables(folders, tmp_path):
    edit_json(save_case(tmp_path, "gemma2", tie_word_embeddings=False) / "config.json", tie_word_embeddings=True)
    with pytest.raises(InvalidRequest, match="lm_head of its own"):
        engine_for(folders["gemma2"]).update_weights(str(tmp_path))


@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if not family.is_encoder])
def test_every_key_that_transformers_knows_is_read_and_has_its_default(model_type, tmp_path):
    theirs = transformers.AutoConfig.for_model({"kimi_k2": "deepseek_v3"}.get(model_type, model_type)).get_text_config()
    known = {field.name for field in dataclasses.fields(theirs)}
    known -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    unread = {
        key for key in known - (COMMON_KEYS | FAMILIES[model_type].defaults).keys() if not HARMLESS.fullmatch(key)
    }
    assert unread <= {"attn_logit_softcapping"}  # Gemma 3 has the key, and transformers does not apply it
    theirs.save_pretrained(tmp_path)
    given = {"model_type": model_type}
    if model_type == "glm4_moe":
        given["head_dim"] = 128  # half of its default of 42 is no whole number of pairs
    edit_json(tmp_path / "config.json", **given)
    written = read_config(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(given))
    assert read_config(tmp_path) == written


def test_older_spellings_of_windows_and_ropes(folders, tmp_path):
    raw = json.loads((folders["gemma3"] / "config.json").read_text())
    old = {"rope_theta": 900, "rope_local_base_freq": 70, "rope_scaling": {"type": "linear", "factor": 8}}
    old |= {"sliding_window_pattern": 2, "rope_parameters": None, "layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(raw | old))
    assert read_config(tmp_path) == read_config(folders["gemma3"])


@pytest.mark.parametrize("name", ["qwen3 yarn", "llama linear"])
def test_a_scaled_rope_reaches_past_max_position_embeddings(tmp_path, name):
    save_case(tmp_path, name, max_position_embeddings=64)
    assert engine_for(tmp_path).info.limits.max_total_tokens == 64
    check_against_transformers(engine_for(tmp_path, max_total_tokens=192), tmp_path, lengths=(150,))
    with pytest.raises(StartupError, match="above the model's context"):
        engine_for(tmp_path, max_total_tokens=513)


@pytest.mark.parametrize("stored", ["a head of its own", "only the head"])
def test_tied_tables_are_read_as_transformers_reads_them(tmp_path, stored):
    weights = load_file(save_case(tmp_path, "llama") / "model.safetensors")
    if stored == "only the head":
        del weights["model.embed_tokens.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    check_against_transformers(engine_for(tmp_path), tmp_path, lengths=(20,))


def test_a_key_without_effect_is_named_in_the_log(tmp_path, caplog):
    edit_json(save_case(tmp_path, "llama") / "config.json", sliding_window=5, attention_dropout=0.1)
    edit_json(tmp_path / "config.json", rope_scaling={"rope_type": "yarn", "factor": 4, "attn_factor": 0.9})
    engine_for(tmp_path)
    assert "no effect on a llama: sliding_window, attn_factor\n" in caplog.text


def test_keys_that_only_repeat_what_a_family_does_draw_no_warning(tmp_path):
    path = save_case(tmp_path, "qwen3_moe") / "config.json"
    edit_json(path, max_window_layers=48, use_sliding_window=False, use_qk_norm=True)
    assert read_config(tmp_path).unused_keys == []
    edit_json(path, use_sliding_window=True, use_qk_norm=False)
    assert read_config(tmp_path).unused_keys == ["max_window_layers", "use_qk_norm"]


def with_image(prompt, start, rows, **layout):
    request = sequence(prompt, 3)
    request.embeddings.add(start=start, values=rows.numpy().tobytes(), **layout)
    return request


@torch.inference_mode()
def test_an_image_that_is_read_both_ways_is_never_cut(folders):
    folder, prompt, rows = folders["gemma3"], random_ids(100), torch.randn(30, 54)
    engine, model = engine_for(folder), oracle(folder)
    embedded = model.get_input_embeddings()(torch.tensor([prompt]))
    embedded[0, 45:75] = rows
    distance = torch.arange(100)[:, None] - torch.arange(100)
    visible = distance >= 0
    visible[45:75, 45:75] = True
    masks = {"full_attention": visible, "sliding_attention": visible & (distance < 40)}
    masks = {kind: torch.where(mask, 0, -1e9)[None, None] for kind, mask in masks.items()}
    expected = model(inputs_embeds=embedded, attention_mask=masks).logits[0, -1].log_softmax(0).max().item()

    def ask(engine, rows=rows, **layout):
        return generate(engine, [sequence(random_ids(9)), with_image(prompt, 45, rows, **layout)])[1]

    whole = ask(engine, bidirectional=True)
    assert whole.tokens[0].logprob == pytest.approx(expected, abs=1e-3)
    assert answer(ask(replanned(engine, max_batch_prefill_tokens=31), bidirectional=True)) == answer(whole)
    again = ask(engine, bidirectional=True)
    assert (answer(again), again.cached_tokens) == (answer(whole), 96)
    assert ask(engine).cached_tokens == ask(engine, rows + 1, bidirectional=True).cached_tokens == 32  # before it
    assert (
        "--max-batch-prefill-tokens 30"
        in ask(replanned(engine, max_batch_prefill_tokens=29), bidirectional=True).finish.message
    )
    assert ask(engine, offsets=[0] * 90).finish.reason == pb.FINISH_REASON_INVALID


@torch.inference_mode()
def test_tokens_of_an_image_are_placed_in_three_dimensions(tmp_path):
    folder, prompt, rows = save_case(tmp_path, "qwen2_vl"), random_ids(50), torch.randn(24, 48)
    offsets, model = np.indices((2, 3, 4)).reshape(3, -1), oracle(folder)
    for kernels in [*FLOAT_KERNELS, "torch"]:
        engine = engine_for(folder, kernels=kernels, max_batch_prefill_tokens=16)
        [output] = generate(engine, [with_image(prompt, 10, rows, offsets=offsets.T.flatten())])
        ids = [token.id for token in output.tokens]
        embedded = model.get_input_embeddings()(torch.tensor([prompt + ids]))
        embedded[0, 10:34] = rows
        places = np.hstack([np.tile(np.arange(10), (3, 1)), 10 + offsets, np.tile(14 + np.arange(19), (3, 1))])
        logits = model(inputs_embeds=embedded, position_ids=torch.tensor(places)[:, None]).logits[0, 49:52]
        assert [t.logprob for t in output.tokens] == pytest.approx(logits.log_softmax(1)[range(3), ids], abs=1e-3)
    [far] = generate(engine, [with_image(prompt, 10, rows, offsets=[2040] * 72)])
    assert "past the context" in far.finish.message
    unbounded = with_image(prompt, 10, rows, offsets=[2016] * 72)
    unbounded.stopping.ClearField("max_new_tokens")
    [near] = generate(engine, [unbounded])
    assert (len(near.tokens), near.finish.reason) == (5, pb.FINISH_REASON_LENGTH)
