"""LoRA on a tiny model, against PEFT."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checks import check_against_peft
from tests.support.engines import (
    FLOAT_KERNELS,
    answer,
    engine_for,
    generate,
    random_ids,
    ranks_for,
    replanned,
    sequence,
    with_adapters,
)
from tests.support.models import edit_json, save_adapter, save_tiny
from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb

OPTIONS = {
    "all": {"r": 64, "lora_alpha": 32, "lora_dropout": 0.5},
    "usual": {"r": 3, "target_modules": None, "use_rslora": True},
    "patterns": {"rank_pattern": {"k_proj": 2, "layers.1.mlp.*": 11}, "alpha_pattern": {"^model.layers.0.*": 20}},
    "layers": {"target_modules": ["up_proj", "o_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    "regex": {
        "target_modules": ".*mlp.*_proj",
        "exclude_modules": ["0.mlp.gate_proj"],
        "init_lora_weights": "gaussian",
    },
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {name: save_adapter(tmp_path_factory.mktemp(name), tiny, **options) for name, options in OPTIONS.items()}


@pytest.fixture(scope="module")
def engine(tiny):
    return engine_for(tiny, max_loras=2)


def alone(engine, name, **options):
    return answer(generate(engine, [sequence(random_ids(70), adapter=name, **options)])[0])


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_every_option_matches_peft(tiny, adapters, kernels):
    check_against_peft(with_adapters(engine_for(tiny, max_loras=8, kernels=kernels), **adapters), tiny, adapters)


@pytest.mark.slow
def test_three_shards_load_swap_refuse_and_drop_together(tiny, adapters, tmp_path):
    with ranks_for(tiny, 3, max_loras=2) as engine:
        with pytest.raises(InvalidRequest, match="no adapter_config"):
            with_adapters(engine, bad=tmp_path)
        gone = with_adapters(engine, gone=adapters["all"]).adapters.unload("gone")
        check_against_peft(with_adapters(engine, **adapters), tiny, adapters)
        assert gone.done()


@pytest.mark.parametrize(("kernels", "dtype"), [(name, "bfloat16") for name in FLOAT_KERNELS] + [("auto", "float32")])
def test_the_same_answer_whatever_the_other_adapters(tiny, adapters, kernels, dtype):
    engine = with_adapters(engine_for(tiny, max_loras=3, kernels=kernels, dtype=dtype), **adapters)
    names = ["", *adapters] * 2
    expected = [alone(engine, name, new=30) for name in names]
    assert expected[0] == alone(engine_for(tiny, kernels=kernels, dtype=dtype), "", new=30)
    assert engine.load().prefix_hit_tokens == 64 * len(names) // 2  # each from its own pages only
    for limits in ({}, {"max_batch_prefill_tokens": 13}, {"num_pages": 9}):
        crowded = replanned(engine, False, **limits)
        assert (
            list(map(answer, generate(crowded, [sequence(random_ids(70), 30, adapter=n) for n in names]))) == expected
        )
    assert crowded.load().preemptions > 0


def test_hundreds_take_turns_in_two_slots(tiny, adapters):
    folders = list(adapters.values())
    engine = with_adapters(engine_for(tiny, max_loras=2), **{str(i): folders[i % 5] for i in range(300)})
    outputs = generate(engine, [sequence([5, 6], 2, adapter=str(i)) for i in range(300)])
    assert list(map(answer, outputs)) == list(map(answer, outputs[:5])) * 60
    assert engine.load().adapter_swaps == 300


def test_a_replaced_or_unloaded_adapter_serves_its_sequences_to_their_end(tiny, adapters):
    engine = with_adapters(engine_for(tiny, max_loras=1), a=adapters["all"], other=adapters["usual"])
    old, new = alone(engine, "a"), alone(engine, "other")
    engine.adapters.unload("other")
    engine.add("old", [sequence(random_ids(70), adapter="a")])
    tokens = list(engine.step()["old"][0].tokens)
    with_adapters(engine, a=adapters["usual"]).add("new", [sequence(random_ids(70), adapter="a")])
    gone = engine.adapters.unload("a")
    while engine.planner.sequences:
        assert not gone.done()
        tokens += [token for outputs in engine.step().values() for output in outputs for token in output.tokens]
    assert answer(pb.Output(tokens=tokens)) == old + new
    assert gone.done() and not engine.runner.network.slots.adapters and not engine.info.adapters
    assert "'a', which is not loaded" in generate(engine, [sequence([5], adapter="a")])[0].finish.message


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"trainable_token_indices": [1]},
        {"alora_invocation_tokens": [1]},
        {"an_option_of_next_year": 1},
        {"target_modules": ["q_proj", "v_proj", "lm_head"]},
        {"target_modules": ["q_proj"]},
        {"r": 0},
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(engine, adapters, tmp_path, change):
    edit_json(shutil.copytree(adapters["usual"], tmp_path / "a") / "adapter_config.json", **change)
    with pytest.raises(InvalidRequest, match=f"`{min(change)}`"):
        with_adapters(engine, bad=tmp_path / "a")


def rewritten(adapter, folder, change):
    path = shutil.copytree(adapter, folder) / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)
    return folder


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model", "backbone"])
def test_the_decoder_is_found_under_each_of_its_names(tiny, adapters, tmp_path, prefix):
    def rename(tensors):
        return {name.replace("model.layers", f"{prefix}.layers"): tensor for name, tensor in tensors.items()}

    renamed = rewritten(adapters["usual"], tmp_path / "a", rename)
    engine = with_adapters(engine_for(tiny, max_loras=1), usual=adapters["usual"], renamed=renamed)
    assert alone(engine, "renamed") == alone(engine, "usual") != alone(engine, "")


def test_a_vision_encoder_may_be_adapted_only_if_training_left_it_alone(tiny, adapters, tmp_path):
    module = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.linear"

    def with_tower(name, lora_b):
        tower = {f"{module}.lora_A.weight": torch.ones(3, 8), f"{module}.lora_B.weight": lora_b}
        return rewritten(adapters["usual"], tmp_path / name, lambda tensors: tensors | tower)

    engine = engine_for(tiny, max_loras=1)
    with_adapters(engine, usual=adapters["usual"], untrained=with_tower("untrained", torch.zeros(8, 3)))
    assert alone(engine, "untrained") == alone(engine, "usual")
    with pytest.raises(InvalidRequest, match="vision_tower"):
        with_adapters(engine, trained=with_tower("trained", torch.eye(8, 3)))


def test_weights_that_do_not_fit_are_refused(engine, tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters["usual"], tmp_path / "a")
    tensors = load_file(adapters["usual"] / "adapter_model.safetensors")
    for changed, words in [
        ({name.replace("self_attn", "attn"): tensor for name, tensor in tensors.items()}, "in no layer"),
        (dict(list(tensors.items())[1:]), "has no tensor"),
        ({name: tensor * math.nan for name, tensor in tensors.items()}, "NaN"),
    ]:
        save_file(changed, folder / "adapter_model.safetensors")
        with pytest.raises(InvalidRequest, match=words):
            with_adapters(engine, bad=folder)
    for base, rank, words in [
        (tiny, 65, "--max-lora-rank 65"),
        (save_tiny(tmp_path / "b", hidden_size=60), 8, "shape"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            with_adapters(engine, bad=save_adapter(folder, base, r=rank))
    assert not engine.info.adapters
