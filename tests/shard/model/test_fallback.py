"""Models that transformers runs, each on the fastest way that suits it."""

import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checks import check_against_transformers
from tests.support.engines import engine_for, generate, random_ids, replanned, sequence
from tests.support.models import edit_json, oracle, save_tiny
from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.families import FAMILIES
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.fallback.padded import MAX_COHORTS
from tokenloom_shard.startup.transformers_model import read_network_config

PAGED, PADDED = "with our paged cache", "in padded batches"
SIZES = {"vocab_size": 301, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2}
DECODERS = {
    "gpt2": (PAGED, {}),
    "gpt_neox": (PAGED, {"intermediate_size": 96}),
    "opt": (PAGED, {"ffn_dim": 96, "word_embed_proj_dim": 32}),
    "falcon": (PAGED, {}),
    "starcoder2": (PAGED, GROUPED | {"sliding_window": 30}),
    "olmo2 with a window that it ignores": (PAGED, GROUPED | {"sliding_window": 50}),
    "qwen2_moe": (PAGED, GROUPED | {"num_experts": 4, "moe_intermediate_size": 64}),
    "falcon with alibi": (PADDED, {"alibi": True}),
    "bloom": (PADDED, {}),
    "mamba": (PADDED, {}),
    "lfm2": (PADDED, GROUPED | {"layer_types": ["conv", "full_attention"]}),
    "rwkv": ("in batches of equal length", {}),
}
ENCODER_DECODERS = {
    "t5": {"d_ff": 96, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
    | {"init_std": 0.2, "max_position_embeddings": 64, "forced_eos_token_id": None},
}


def save(folder, name):
    is_two = name in ENCODER_DECODERS
    config = transformers.AutoConfig.for_model(
        name.split()[0], **SIZES | (ENCODER_DECODERS[name] if is_two else DECODERS[name][1])
    )
    torch.manual_seed(0)
    (transformers.AutoModelForSeq2SeqLM if is_two else transformers.AutoModelForCausalLM).from_config(
        config
    ).save_pretrained(folder)
    return folder


def ids_of(output):
    return [token.id for token in output.tokens]


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    return engine_for(save(tmp_path_factory.mktemp("bloom"), "bloom"))


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_takes_its_way_and_matches_transformers(tmp_path, caplog, name):
    caplog.set_level("INFO")
    impl = "transformers" if name in FAMILIES else "auto"
    engine = engine_for(save(tmp_path, name), max_batch_prefill_tokens=48, model_impl=impl)
    assert f"transformers runs the model, {DECODERS[name][0]}." in caplog.text
    assert not engine.info.batch_invariant
    assert (
        read_network_config(tmp_path, False).max_position_embeddings
        == engine.runner.network.config.max_position_embeddings
    )
    check_against_transformers(engine, tmp_path, lengths=(70, 35))
    requests = [sequence(random_ids(30 + 3 * i, i), 3 + i) for i in range(4)]
    alone = [ids_of(generate(engine, [request])[0]) for request in requests]
    assert list(map(ids_of, generate(engine, requests))) == alone
    assert (engine.planner.load().prefix_hit_tokens > 0) == (DECODERS[name][0] == PAGED)
    small = replanned(engine, num_pages=3)
    assert list(map(ids_of, generate(small, [sequence(random_ids(30 + 3 * i, i), 3 + i) for i in range(4)]))) == alone


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_an_encoder_decoder_matches_generate_in_a_batch_and_when_resumed(tmp_path, name):
    save(tmp_path, name)
    edit_json(tmp_path / "generation_config.json", forced_bos_token_id=1 if name == "bart" else None)
    engine, model = engine_for(tmp_path), oracle(tmp_path)
    prompts = [random_ids(length, length) for length in (5, 20, 11, 50)]
    outputs = generate(engine, [sequence(ids, 4 + i, repetition_penalty=3) for i, ids in enumerate(prompts)])
    for prompt, output in zip(prompts, outputs, strict=True):
        count = len(output.tokens)
        asked = {"max_new_tokens": count + (name == "bart"), "repetition_penalty": 3.0, "eos_token_id": None}
        theirs = model.generate(torch.tensor([prompt]), output_logits=True, return_dict_in_generate=True, **asked)
        assert ids_of(output) == theirs.sequences[0, -count:].tolist()
        logprobs = torch.cat(theirs.logits)[-count:].log_softmax(1)[range(count), ids_of(output)]
        assert [token.logprob for token in output.tokens] == pytest.approx(logprobs.tolist(), abs=1e-3)
    resumed = sequence(prompts[3], 7, repetition_penalty=3)
    resumed.generated_ids.extend(ids_of(outputs[3])[:3])
    assert ids_of(generate(engine, [resumed])[0]) == ids_of(outputs[3])[3:]
    assert "no logprobs for its prompt" in generate(engine, [sequence(prompts[0], prompt_from=1)])[0].finish.message
    if name == "bart":
        full, too_long = generate(engine, [sequence(random_ids(64), 64), sequence(random_ids(65))])
        assert (len(full.tokens), full.finish.reason) == (62, pb.FINISH_REASON_LENGTH)
        assert "reads at most 64 tokens" in too_long.finish.message


def test_sequences_that_arrive_one_by_one_gather_into_batches(bloom):
    engine, sizes = replanned(bloom), []
    hook = bloom.runner.network.model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    for id_ in range(MAX_COHORTS + 5):
        request = sequence(random_ids(9, id_), 12)
        request.id = id_
        engine.add("test", [request])
        engine.step()
    assert engine.planner.load().waiting_sequences == 5
    while engine.planner.sequences:
        engine.step()
    hook.remove()
    assert set(sizes) == {1, 5}


def test_wide_requests_that_take_turns_compute_little_again(bloom):
    engine, read = replanned(bloom, max_batch_size=12), []
    requests = [sequence(random_ids(40, seed), 40) for seed in range(24)]
    for index, request in enumerate(requests):
        request.share.request = 1 + index % 2
    hook = bloom.runner.network.model.register_forward_pre_hook(
        lambda _, __, given: read.append(given["input_ids"].numel()), with_kwargs=True
    )
    outputs = generate(engine, requests)
    hook.remove()
    assert sum(read) < 2 * engine.planner.load().computed_tokens
    assert ids_of(outputs[0]) == ids_of(generate(engine, requests[:1])[0])


def test_a_paused_sequence_goes_on_with_the_same_tokens(bloom):
    engine, requests = replanned(bloom), [sequence(random_ids(9, seed), 6) for seed in range(2)]
    expected, tokens = ids_of(generate(engine, requests)[0]), []
    requests[0].allowance = 2
    engine.add("test", requests)
    for step in range(12):
        tokens += [id_ for output in engine.step().get("test", []) if output.id == 0 for id_ in ids_of(output)]
        engine.allow("test", {0: 6 * (step >= 4)})
    assert tokens == expected


def test_the_padding_for_a_longer_neighbour_takes_none_of_the_context(tmp_path):
    config = transformers.AutoConfig.for_model("mpt", max_seq_len=64, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    engine, short = engine_for(tmp_path), sequence(random_ids(34), 12)
    assert ids_of(generate(engine, [sequence(random_ids(60), 4), short])[1]) == ids_of(generate(engine, [short])[0])


def test_what_this_path_lacks_is_refused_by_name(bloom, tmp_path):
    states, embedded = sequence([5, 6]), sequence([5, 6])
    states.hidden_states = True
    embedded.embeddings.add(values=bytes(4 * 64))
    assert [output.finish.message.split()[0] for output in generate(bloom, [states, embedded])] == [
        "`hidden_states`",
        "`embeddings`",
    ]
    with pytest.raises(InvalidRequest, match="cannot be replaced"):
        bloom.update_weights(str(tmp_path))


def test_embeddings_stand_in_for_tokens_with_the_paged_cache(tmp_path):
    engine, prompt = engine_for(save(tmp_path, "gpt2")), random_ids(20)
    request = sequence([*prompt[:5], *[0] * 10, *prompt[15:]])
    rows = oracle(tmp_path).get_input_embeddings()(torch.tensor(prompt[5:15]))
    request.embeddings.add(start=5, values=rows.detach().numpy().tobytes())
    ours, plain = generate(engine, [request, sequence(prompt)])
    assert ids_of(ours) == ids_of(plain)


def test_embeddings_harm_no_neighbour_where_layers_read_the_ids_too(tmp_path):
    sizes = {"head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 8}
    config = transformers.AutoConfig.for_model("gemma4_text", **SIZES | GROUPED | sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    engine = engine_for(tmp_path, model_impl="transformers")
    embedded, plain = sequence(random_ids(9)), sequence(random_ids(20))
    embedded.embeddings.add(start=2, values=torch.randn(3, 64).numpy().tobytes())
    assert ids_of(generate(engine, [embedded, plain])[1]) == ids_of(generate(engine, [plain])[0])


@pytest.mark.parametrize(
    ("changes", "settings", "reason"),
    [({"hidden_act": "relu"}, {}, "`hidden_act`"), ({}, {"model_impl": "transformers"}, "--model-impl")],
)
def test_a_feature_that_our_decoder_lacks_sends_a_model_to_transformers(tmp_path, caplog, changes, settings, reason):
    caplog.set_level("INFO")
    engine = engine_for(save_tiny(tmp_path, dtype="bfloat16", **changes), **settings)
    assert f"Loading with transformers, since {reason}" in caplog.text
    assert (engine.info.model_impl, engine.info.dtype) == ("transformers-paged", "bfloat16")
    check_against_transformers(engine, tmp_path, tolerance=0.3, lengths=(40,))


def test_a_missing_tensor_is_named_and_not_made_up(tmp_path):
    weights = load_file(save(tmp_path, "gpt2") / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"no tensor transformer\.h\.1\.mlp\.c_fc\.weight"):
        engine_for(tmp_path)


def test_a_config_cannot_name_attention_code_on_the_hub(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", attn_implementation="nobody/no-such-kernel")
    assert engine_for(folder, model_impl="transformers").info.model_impl == "transformers-paged"


@pytest.mark.parametrize("name", ["gpt_neox", "qwen2_moe"])
def test_loading_never_holds_the_weights_twice(tmp_path, monkeypatch, name):
    """The memory check counts them once."""
    experts, packed, most = weakref.WeakSet(), weakref.WeakSet(), [0]
    read, pack = Checkpoint._read, Kernels.pack

    def note(alive, tensor):
        alive.add(tensor)
        most.append(len(alive))
        return tensor

    save(tmp_path, name)
    monkeypatch.setattr(Checkpoint, "_read", lambda *a: note(experts, read(*a)) if "experts" in a[1] else read(*a))
    monkeypatch.setattr(
        Kernels, "pack", lambda k, w, *a, **kw: pack(k, note(packed, w) if w.requires_grad else w, *a, **kw)
    )
    engine_for(tmp_path)
    assert 0 < max(most) <= {"gpt_neox": 2, "qwen2_moe": 12}[name]  # of 9 layers, or of 24 parts of experts


def test_an_older_checkpoint_names_its_first_token_in_config_json(tmp_path):
    (save(tmp_path, "bart") / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", forced_bos_token_id=7)
    assert engine_for(tmp_path).runner.network.decoder_start == [2, 7]
