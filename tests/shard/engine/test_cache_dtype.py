"""An engine whose cache has 8 bits: it holds more, answers nearly alike, and keeps its bits under any load."""

import statistics

import pytest

from tests.shard.engine.test_recurrent_state import generate_apart
from tests.shard.model import test_fallback
from tests.support.checks import check_same_answer
from tests.support.drafts import check_unchanged
from tests.support.engines import answer, engine_for, generate, random_ids, ranks_for, replanned, sequence
from tests.support.heads import ModelWithHead
from tests.support.models import save_case, save_tiny
from tokenloom_proto.errors import StartupError
from tokenloom_proto.fingerprints import weights_of
from tokenloom_shard.engine.reload import replace_weights

MOST_ERROR = {"int8": 0.03, "fp8": 0.15}  # the median, in a logprob of a model with large random weights


def median_error(engine, other):
    ours, theirs = (generate(each, [sequence(random_ids(90), 1, prompt_from=1)])[0] for each in (engine, other))
    pairs = zip(ours.prompt_tokens, theirs.prompt_tokens, strict=True)
    return statistics.median(abs(a.logprob - b.logprob) for a, b in pairs)


@pytest.mark.parametrize(
    ("case", "cache_dtype"),
    [("llama", "fp8"), ("gemma4 like E2B", "int8"), ("qwen3_5", "int8"), ("deepseek_v3", "int8")],
)
def test_each_kind_of_layer_answers_nearly_as_unrounded_and_alike_under_any_load(tmp_path, case, cache_dtype):
    engine = engine_for(save_case(tmp_path, case), kv_cache_dtype=cache_dtype)
    assert engine.info.batch_invariant
    assert 0 < median_error(replanned(engine), engine_for(tmp_path)) < MOST_ERROR[cache_dtype]
    check_same_answer(engine)


def test_the_same_memory_holds_more_tokens_under_another_fingerprint(tmp_path):
    save_tiny(tmp_path, head_dim=64)
    engines = [engine_for(tmp_path, dtype="bfloat16", kv_cache_dtype=each) for each in ("auto", "int8", "fp8")]
    usual, *smaller = (sum(tensor.nbytes for tensor in engine.runner.cache.tensors) for engine in engines)
    assert [usual / size for size in smaller] == [128 / 68] * 2
    assert len({engine.info.fingerprint for engine in engines}) == 3
    assert len({weights_of(engine.info.fingerprint) for engine in engines}) == 1


def test_pages_go_from_a_prefill_group_to_a_decode_group_with_a_prediction_head(tmp_path):
    ModelWithHead(tmp_path, "qwen3_5")
    settings = {"kv_cache_dtype": "int8", "dtype": "bfloat16", "prediction_head": True}
    decode = engine_for(tmp_path, **settings)
    assert check_unchanged(decode, [sequence(random_ids(70), 20)], drafting=replanned(decode)).drafted_tokens
    [expected] = generate(replanned(decode), [sequence(random_ids(100), 9)])
    prefill = engine_for(tmp_path, role="prefill", **settings)
    output, _ = generate_apart(prefill, replanned(decode), sequence(random_ids(100), 9))
    assert answer(output) == answer(expected)


def test_a_draft_model_has_the_same_type_of_cache(tiny):
    """So a model that drafts for itself is never wrong."""
    engine = engine_for(tiny, kv_cache_dtype="fp8", draft_model=str(tiny))
    load = check_unchanged(engine, [sequence(random_ids(40), 100)], drafting=replanned(engine))
    assert load.accepted_tokens == load.drafted_tokens > 0


def test_new_weights_keep_the_type_of_the_cache(tiny):
    engine = engine_for(tiny, kv_cache_dtype="int8", prefix_caching=False)
    [before] = generate(engine, [sequence(random_ids(40))])
    replace_weights(engine.runner.network, tiny, lambda _: None)
    assert answer(generate(engine, [sequence(random_ids(40))])[0]) == answer(before)


@pytest.mark.slow
def test_ranks_with_unequal_heads_agree_on_frames(tmp_path):
    save_case(tmp_path, "gemma3")
    with ranks_for(tmp_path, 3, kv_cache_dtype="int8") as engine:
        assert 0 < median_error(engine, engine_for(tmp_path)) < MOST_ERROR["int8"]


def test_a_model_of_transformers_needs_the_paged_cache(tmp_path):
    folder = test_fallback.save(tmp_path / "paged", "gpt2")
    engine = engine_for(folder, kv_cache_dtype="int8")
    usual = engine_for(folder)
    assert engine.info.model_impl == "transformers-paged"
    assert engine.info.fingerprint != usual.info.fingerprint
    assert engine.runner.network.page_bytes < usual.runner.network.page_bytes / 2
    assert 0 < median_error(engine, usual) < MOST_ERROR["int8"]
    with pytest.raises(StartupError, match="--kv-cache-dtype int8 needs the paged cache"):
        engine_for(test_fallback.save(tmp_path / "padded", "bloom"), kv_cache_dtype="int8")


@pytest.mark.parametrize(("family", "is_advised"), [("gpt2", True), ("bloom", False)])
def test_a_lack_of_memory_advises_8_bits_only_where_they_are_allowed(tmp_path, family, is_advised):
    with pytest.raises(StartupError, match="What would help") as raised:
        engine_for(test_fallback.save(tmp_path, family), max_batch_total_tokens=2**31 - 1)
    assert ("--kv-cache-dtype" in str(raised.value)) == is_advised


def test_an_encoder_is_left_as_it_is(tmp_path, caplog):
    save_tiny(tmp_path, "bert", head="ForSequenceClassification")
    assert engine_for(tmp_path, kv_cache_dtype="int8").info.fingerprint == engine_for(tmp_path).info.fingerprint
    assert "--kv-cache-dtype has no effect here" in caplog.text
