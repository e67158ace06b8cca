"""What `test_families.py` does not see of the newer kinds of attention and of Mamba-2."""

import json

import numpy as np
import pytest
import torch

from tests.support.checks import check_against_peft, check_against_transformers, check_same_answer
from tests.support.engines import engine_for, generate, random_ids, ranks_for_each, sequence, with_adapters
from tests.support.models import oracle, save_adapter, save_case
from tokenloom_shard.checkpoint.config import read_config


@torch.inference_mode()
def test_the_axes_of_an_image_take_turns_in_an_interleaved_rope(tmp_path):
    folder = save_case(tmp_path, "qwen3_vl")
    prompt = random_ids(40)
    rows = torch.randn(24, 54)
    offsets = np.indices((2, 3, 4)).reshape(3, -1)
    request = sequence(prompt, 1)
    request.embeddings.add(start=10, values=rows.numpy().tobytes(), offsets=offsets.T.flatten())
    [token] = generate(engine_for(folder), [request])[0].tokens

    model = oracle(folder)
    embedded = model.get_input_embeddings()(torch.tensor([prompt]))
    embedded[0, 10:34] = rows
    places = np.hstack([np.tile(np.arange(10), (3, 1)), 10 + offsets, np.tile(14 + np.arange(6), (3, 1))])
    logits = model(inputs_embeds=embedded, position_ids=torch.tensor(places)[:, None]).logits[0, -1]
    assert token.logprob == pytest.approx(logits.log_softmax(0)[token.id].item(), abs=1e-3)


def test_olmos_own_files_scale_only_the_rope_of_the_full_layers(tmp_path):
    path = save_case(tmp_path, "olmo3") / "config.json"
    expected = read_config(tmp_path)
    raw = json.loads(path.read_text())
    scaling = raw.pop("rope_parameters")["full_attention"]
    path.write_text(json.dumps(raw | {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}))
    assert read_config(tmp_path) == expected


@pytest.mark.parametrize("name", ["olmo3", "nemotron_h"])
def test_new_weights_replace_the_gains_of_split_norms_and_the_scans_vectors(tmp_path, name):
    engine = engine_for(save_case(tmp_path / "old", name))
    engine.update_weights(str(save_case(tmp_path / "new", name, seed=1)))
    check_against_transformers(engine, tmp_path / "new", lengths=(20,))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_next", ["q_proj", "v_proj"]),  # with the gates
        ("gemma4 like E2B", ["q_proj", "k_proj"]),
        ("olmo3", ["q_proj", "k_proj"]),
        ("nemotron_h", ["in_proj", "q_proj", "up_proj"]),
    ],
)
def test_adapters_act_on_the_projections(tmp_path, name, targets):
    folder = save_case(tmp_path / "base", name)
    adapters = {"a": save_adapter(tmp_path / "adapter", folder, target_modules=targets)}
    check_against_peft(with_adapters(engine_for(folder, max_loras=1), **adapters), folder, adapters)


@pytest.mark.slow
def test_norms_span_three_ranks_of_which_two_share_a_group_or_a_key_head(tmp_path):
    folders = [save_case(tmp_path / "olmo", "olmo3"), save_case(tmp_path / "nemotron", "nemotron_h", n_groups=2)]
    with ranks_for_each(3) as load:
        for folder in folders:
            check_against_transformers(load(folder), folder, lengths=(45,))


def test_a_quantised_mamba_gives_the_same_answer_whatever_the_load(tmp_path):
    check_same_answer(engine_for(save_case(tmp_path, "granite 4 with experts"), quantize="int8"))


def test_ministral_3_runs_within_mistral_3(tmp_path):
    import transformers

    text = transformers.AutoConfig.from_pretrained(save_case(tmp_path / "text", "ministral3")).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "whole")
    engine = engine_for(tmp_path / "whole")
    assert engine.info.model_impl == "tokenloom"
    check_against_transformers(engine, tmp_path / "whole", lengths=(140,))
