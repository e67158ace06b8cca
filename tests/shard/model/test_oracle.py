"""Our answers against transformers'."""

import pytest
import torch

from tests.support.engines import FLOAT_KERNELS, engine_for, generate, sequence
from tests.support.models import oracle, oracle_logprobs
from tests.support.prompts import VARIED
from tokenloom_text.tokenizer import Tokenizer


def chosen(logprobs, ids):
    return logprobs[torch.arange(len(ids)), torch.tensor(ids)]


@pytest.fixture(scope="module")
def reference(smol):
    """For each prompt: its ids, then 32 greedy tokens, and the logprobs of all but the first."""
    model, tokenizer, cases = oracle(smol), Tokenizer(smol), []
    prompts = [tokenizer.encode(text, True) for text in VARIED]
    outputs = generate(engine_for(smol, dtype="float32"), [sequence(ids, 32, prompt_from=1) for ids in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = prompt + [token.id for token in output.tokens]
        logprobs = oracle_logprobs(model, ids)[:-1]
        cases.append((ids, output, logprobs.argmax(1), chosen(logprobs, ids[1:])))
    return cases


def test_float32_gives_the_same_greedy_tokens_and_logprobs(reference):
    worst = 0
    for ids, output, likeliest, logprobs in reference:
        assert ids[-32:] == likeliest[-32:].tolist()  # each is the greedy choice after those before it
        ours = torch.tensor([token.logprob for token in [*output.prompt_tokens, *output.tokens]])
        worst = max(worst, (ours - logprobs).abs().max())
    print(f"largest logprob error: {worst:.2g}")
    assert worst < 1e-3


@pytest.mark.slow
def test_bfloat16_is_no_further_off_than_in_transformers(smol, reference):
    exact, model = torch.cat([case[3] for case in reference]), oracle(smol, torch.bfloat16)
    theirs = (torch.cat([chosen(oracle_logprobs(model, ids), ids[1:]) for ids, *_ in reference]) - exact).abs()
    for kernels in FLOAT_KERNELS[:3]:
        requests = [sequence(ids, 0, top=0, prompt_from=1) for ids, *_ in reference]
        outputs = generate(engine_for(smol, dtype="bfloat16", kernels=kernels), requests)
        ours = (torch.tensor([token.logprob for output in outputs for token in output.prompt_tokens]) - exact).abs()
        print(
            f"{kernels}: mean {ours.mean():.4f}, max {ours.max():.3f}; theirs {theirs.mean():.4f}, {theirs.max():.3f}"
        )
        assert ours.mean() <= theirs.mean()
        assert ours.max() <= theirs.max()
