"""Models whose indexer picks the keys that each query sees. transformers runs them, in padded batches.

A key's score is a weighted sum of ReLUs, one for each of the indexer's heads, and so exactly 0 if all of them are off.
With few heads many keys tie there, and `torch.topk` breaks ties by the length of its row, padding included.
Real models have 32 or 64 heads, with which that all but never happens.
"""

import functools

import pytest
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from tests.support.cases.deepseek import LATENT
from tests.support.engines import engine_for, generate, random_ids, sequence
from tests.support.models import oracle, oracle_logprobs, save_tiny

SPARSE = LATENT | {"first_k_dense_replace": 2, "index_topk": 50, "index_head_dim": 16, "pad_token_id": 0}


def worst_error(engine, model):
    """Compare three prompts in one batch, all longer than `index_topk`, with a pass of each alone and uncached."""
    prompts = [random_ids(length, length) for length in (75, 100, 126)]
    errors = []
    for prompt, output in zip(prompts, generate(engine, [sequence(ids) for ids in prompts]), strict=True):
        expected = oracle_logprobs(model, prompt + [token.id for token in output.tokens])[len(prompt) - 1 : -1]
        errors += [abs(token.logprob - row[token.id]) for token, row in zip(output.tokens, expected, strict=True)]
    return max(errors)


@pytest.mark.parametrize(("model_type", "heads"), [("deepseek_v32", 64), ("glm_moe_dsa", 32)])
def test_with_a_real_number_of_indexer_heads_a_batch_matches_an_uncached_pass(tmp_path, model_type, heads):
    engine = engine_for(save_tiny(tmp_path, model_type, **SPARSE, index_n_heads=heads))
    assert engine.info.model_impl == "transformers-padded"
    assert worst_error(engine, oracle(tmp_path)) < 1e-4


def test_with_few_heads_it_matches_once_ties_are_broken_by_position(tmp_path, monkeypatch):
    by_position = functools.partial(modeling_deepseek_v32.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_deepseek_v32, "select_topk_indices", by_position)
    engine = engine_for(save_tiny(tmp_path, "deepseek_v32", **SPARSE, index_n_heads=2))
    assert worst_error(engine, oracle(tmp_path)) < 1e-4
