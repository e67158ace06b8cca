"""Encoders, heads and pooling modes on tiny models, against transformers and sentence-transformers."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.checks import check_pooled
from tests.support.engines import FLOAT_KERNELS, engine_for, generate, pool, random_ids, ranks_for, replanned
from tests.support.models import EMBEDDER, edit_json, save_tiny
from tokenloom_launcher.downloads.models import find_model
from tokenloom_proto.errors import StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.config import read_config
from tokenloom_text.pooling_config import read_pooling_config

FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "llama"]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROMPTS = [random_ids(300, 1), [7], [*random_ids(20, 2), 1, 1, *random_ids(11, 3), 1]]  # 1 is padding to some


@pytest.mark.parametrize("head", ["", "ForSequenceClassification", "ForTokenClassification"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_and_head_matches_transformers(tmp_path, family, head):
    folder = save_tiny(tmp_path, family, head=head, num_labels=3, pad_token_id=1)
    check_pooled(engine_for(folder), folder, head, PROMPTS, None if head else pb.TASK_TOKEN_EMBED)


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [*((name, dtype) for name in FLOAT_KERNELS for dtype in ("bfloat16", "float32")), ("torch", "float32")],
)
def test_every_kind_of_kernels_encodes_alike_in_any_batch(tmp_path, kernels, dtype):
    engine = engine_for(save_tiny(tmp_path, "mpnet", head=""), kernels=kernels, dtype=dtype, pooling="mean")
    assert engine.info.kernels == kernels
    check_pooled(engine, tmp_path, "", PROMPTS, pb.TASK_TOKEN_EMBED, 1e-4 if dtype == "float32" else 0.25)
    if kernels != "torch":
        crowd = [random_ids(1 + 13 * i, i) for i in range(40)]
        together = pool(engine, crowd + PROMPTS)
        assert 1 < engine.planner.load().steps < 10
        assert all(map(np.array_equal, together[40:], (pool(engine, [ids])[0] for ids in PROMPTS)))


def test_an_encoder_on_two_shards(tmp_path):
    with ranks_for(save_tiny(tmp_path, "mpnet", head="ForSequenceClassification"), 2) as engine:
        check_pooled(engine, tmp_path, "ForSequenceClassification", PROMPTS)


def test_a_decoder_that_reads_both_ways(tmp_path):
    check_pooled(engine_for(save_tiny(tmp_path, head="", is_causal=False)), tmp_path, "", PROMPTS, pb.TASK_TOKEN_EMBED)


@pytest.fixture(scope="module")
def stacked(tmp_path_factory, smol):
    """A decoder, every pooling mode and two dense layers, as sentence-transformers saves them."""
    base, folder = (
        save_tiny(tmp_path_factory.mktemp("base"), tokenizer_from=smol, head=""),
        tmp_path_factory.mktemp("st"),
    )
    dense = [modules.Dense(54 * len(MODES), 20), modules.Dense(20, 9, False, torch.nn.Identity())]
    edit_json(base / "tokenizer_config.json", chat_template=None)
    model = SentenceTransformer(modules=[modules.Transformer(str(base)), modules.Pooling(54, MODES), *dense])
    model.save(str(folder), create_model_card=False)
    return folder, model


@torch.inference_mode()
def test_every_mode_matches_sentence_transformers_however_a_decoder_is_chunked(stacked):
    engine, model = engine_for(stacked[0]), stacked[1]
    whole = pool(engine, PROMPTS)
    for ids, ours in zip(PROMPTS, whole, strict=True):
        features = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.int64)}
        assert ours == pytest.approx(model(features)["sentence_embedding"][0].numpy(), abs=1e-4)
    for size in (1, 13):
        assert all(map(np.array_equal, pool(replanned(engine, max_batch_prefill_tokens=size), PROMPTS), whole))

    engine = replanned(engine, num_pages=10, max_batch_prefill_tokens=50)
    engine.add("early", [pb.Sequence(prompt_ids=PROMPTS[0], pooling=pb.Pooling(task=pb.TASK_EMBED))])
    engine.step()
    engine.add("urgent", [pb.Sequence(prompt_ids=[5], priority=1, pooling=pb.Pooling(task=pb.TASK_TOKEN_EMBED))])
    outputs = [output for _ in range(10) for output in engine.step().get("early", [])]
    assert engine.planner.load().preemptions == 1 and [o.pooled for o in outputs] == [whole[0].tobytes()]


def test_a_cross_encoder_of_modules_and_a_shortened_embedder_match_their_library(tmp_path):
    source, text = str(find_model(EMBEDDER, None)), "green tea"
    head = modules.Dense(384, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    cross = CrossEncoder(modules=[modules.Transformer(source), modules.Pooling(384, "cls"), head], num_labels=1)
    short = SentenceTransformer(source, truncate_dim=64)
    cross.save(str(tmp_path / "cross"), create_model_card=False)
    short.save(str(tmp_path / "short"), create_model_card=False)
    pair, engine = short.tokenizer.encode(text, text), engine_for(tmp_path / "short")
    ours = pool(engine_for(tmp_path / "cross"), [pair], second_segment=4)[0]
    assert ours == pytest.approx(cross.predict([(text, text)]), abs=1e-4)
    assert pool(engine, [pair[:4]])[0] == pytest.approx(short.encode(text), abs=1e-4)
    assert len(pool(engine, [[7]], pb.TASK_TOKEN_EMBED)[0]) == 384


def test_a_last_token_embedding_uses_the_prefix_cache_and_keeps_its_bits(tiny):
    engine = engine_for(tiny, task="embed")
    first = pool(engine, PROMPTS[:1])[0]
    assert np.array_equal(pool(engine, PROMPTS[:1])[0], first) and engine.planner.load().prefix_hit_tokens == 288
    assert np.linalg.norm(first) == pytest.approx(1)


def test_a_broken_or_invalid_input_ends_only_itself(tmp_path):
    engine = engine_for(save_tiny(tmp_path, "bert", head=""), kernels="torch", pooling="mean")
    engine.runner.network.embedding.data[200] = math.nan
    embed = pb.Pooling(task=pb.TASK_EMBED)
    sequences = [
        pb.Sequence(prompt_ids=[5, 6], pooling=embed),
        pb.Sequence(prompt_ids=[5, 200], pooling=embed),
        pb.Sequence(prompt_ids=[5]),
        pb.Sequence(prompt_ids=[5], pooling=pb.Pooling(task=pb.TASK_CLASSIFY)),
        pb.Sequence(prompt_ids=[5], pooling=embed, sampling=pb.Sampling(temperature=1)),
        pb.Sequence(prompt_ids=[5] * 2049, pooling=embed),
        pb.Sequence(prompt_ids=[5], pooling=pb.Pooling(task=pb.TASK_EMBED, skip_tokens=1)),
    ]
    reasons = [output.finish.reason for output in generate(engine, sequences)]
    assert reasons == [pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_FAILED, *[pb.FINISH_REASON_INVALID] * 5]


def test_old_tensor_names_load_and_new_weights_replace_the_head_too(tmp_path):
    old = save_tiny(tmp_path / "old", "bert", head="ForSequenceClassification")
    tensors = load_file(old / "model.safetensors")
    renamed = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t * 2 for n, t in tensors.items()
    }
    save_file(renamed, old / "model.safetensors")
    engine, new = engine_for(old), save_tiny(tmp_path / "new", "bert", head="ForSequenceClassification")
    engine.update_weights(str(new))
    check_pooled(engine, new, "ForSequenceClassification", PROMPTS)


@pytest.mark.parametrize(
    ("changes", "activation"),
    [
        ({}, "softmax"),
        ({"id2label": {"0": "x"}}, "sigmoid"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"problem_type": "regression"}, "identity"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, "identity"),
    ],
)
def test_the_activation_comes_from_the_config(tmp_path, changes, activation):
    config = {"architectures": ["BertForSequenceClassification"]} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_pooling_config(tmp_path).activation_fn == activation


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"architectures": ["BertForQuestionAnswering"]}, "--task embed"),
        ("modules.json", [{"type": "sentence_transformers.models.LSTM", "path": "1"}], "lstm"),
        ("modules.json", [{"type": "Pooling", "path": "1_Pooling"}], "1_Pooling has no config.json"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, file, content, words):
    path = save_tiny(tmp_path, "bert", head="") / file
    edit_json(path, **content) if path.exists() else path.write_text(json.dumps(content))
    with pytest.raises(StartupError, match=words):
        read_config(tmp_path)


def test_a_task_that_the_checkpoint_lacks_is_refused(tmp_path):
    for task, words in [("generate", "neither generate"), ("classify", "no head")]:
        with pytest.raises(StartupError, match=words):
            engine_for(save_tiny(tmp_path, "bert", head=""), task=task)
