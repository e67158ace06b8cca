"""Promises that every kind of engine must keep."""

import math
from functools import partial

import pytest
import torch

from tests.support.drafts import with_seer
from tests.support.engines import answer, generate, pool, random_ids, replanned, sequence
from tests.support.models import oracle, oracle_logprobs
from tokenloom_proto.v1 import shard_pb2 as pb

SEEDED = {
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 0.95,
    "seed": 42,
    "repetition_penalty": 1.2,
    "presence_penalty": 1,
    "typical_p": 0.9,
}


def subjects():
    return [sequence(random_ids(70, 1), 30), sequence(random_ids(93, 2), 12, **SEEDED)]


def others():
    return [sequence(random_ids(2 + 5 * i, 9 + i), 5 + 2 * i, top=i % 7, temperature=i % 2, seed=i) for i in range(15)]


def check_same_answer(engine):
    """Alone, cached, speculated, crowded, chunked and preempted, and as one prompt pass scores it."""
    engine_with = partial(replanned, engine)
    engine = engine_with()
    layout = engine.runner.cache.layout
    outputs = [generate(engine, [subject])[0] for subject in subjects()]
    alone = list(map(answer, outputs))
    assert engine.planner.load().prefix_hit_tokens == 0

    cached = generate(engine, subjects())
    first_hit = 32 if layout.state_frames else 64  # a snapshot keeps its distance from a prompt's end
    assert [output.cached_tokens for output in cached] == [first_hit, 64]
    assert list(map(answer, cached)) == alone

    _check_scores(engine, subjects(), [[(token.id, token.logprob) for token in output.tokens] for output in outputs])

    drafting = with_seer(engine, outputs)
    assert list(map(answer, generate(drafting, subjects()))) == alone
    assert drafting.load().drafted_tokens > drafting.load().accepted_tokens > 0

    crowded = generate(engine_with(prefix_caching=False), others()[:7] + subjects() + others()[7:])
    assert list(map(answer, crowded[7:9])) == alone

    for size in (1, 13, 32):
        chunked = generate(engine_with(max_batch_prefill_tokens=size), subjects())
        assert list(map(answer, chunked)) == alone

    four_states = math.ceil(4 * (layout.state_frames + layout.input_frames) / layout.frames_for_all_layers)
    for prefix_caching in (True, False):
        engine = engine_with(num_pages=8 + four_states, prefix_caching=prefix_caching)
        older = [sequence(random_ids(31, seed), 8) for seed in (3, 4)]  # they take any page that a window gives back
        assert list(map(answer, generate(engine, older + subjects())[2:])) == alone
        assert engine.load().preemptions > 0


def check_one_pass(engine, requests):
    """The audit's premise: an uncached pass over a prompt and its reply gives the reply's raw logprobs, to the bit."""
    for request in requests:
        request.raw_logprobs = True
    outputs = generate(engine, requests)
    replies = [
        [(token.id, token.raw_logprob) for token in output.tokens if token.HasField("raw_logprob")]
        for output in outputs
    ]
    _check_scores(engine, requests, replies)
    return replies


def _check_scores(engine, requests, replies):
    passes = [
        pb.Sequence(
            prompt_ids=[*request.prompt_ids, *(id_ for id_, _ in reply)],
            embeddings=request.embeddings,
            adapter=request.adapter,
            stopping=pb.Stopping(max_new_tokens=0),
            logprobs=pb.Logprobs(prompt_from=len(request.prompt_ids)),
            bypass_cache=True,
        )
        for request, reply in zip(requests, replies, strict=True)
    ]
    for reply, scored in zip(replies, generate(engine, passes), strict=True):
        assert reply and not scored.cached_tokens
        assert [(token.id, token.logprob) for token in scored.prompt_tokens] == reply


def check_constants_are_whole(network):
    """No tensor that a network's parts refer to may escape its checksums, but for a few numbers from the config."""
    from_config = ("axes", "parts", "shares")
    unvisited = [vars(network)]
    seen = set()
    found = set()
    while unvisited:
        item = unvisited.pop()
        if id(item) in seen or any(item is other for other in (network.kernels, network.group, network.slots)):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor) and item.numel():
            found.add((item.data_ptr(), item.shape))
        elif isinstance(item, dict):
            unvisited += item.values()
        elif isinstance(item, list | tuple):
            unvisited += item
        elif type(item).__module__.startswith("tokenloom_shard."):
            unvisited += [value for name, value in getattr(item, "__dict__", {}).items() if name not in from_config]
    assert found == {(tensor.data_ptr(), tensor.shape) for tensor in network.constants() if tensor.numel()}


def check_against_transformers(engine, folder, tolerance=1e-3, lengths=(290,)):
    prompts, model = [random_ids(length, length) for length in lengths], oracle(folder)
    for prompt, output in zip(
        prompts, generate(engine, [sequence(ids, prompt_from=1) for ids in prompts]), strict=True
    ):
        tokens = [*output.prompt_tokens, *output.tokens]
        assert len(tokens) == len(prompt) + 7
        expected = oracle_logprobs(model, [prompt[0], *(token.id for token in tokens)])[:-1]
        for token, row in zip(tokens, expected, strict=True):
            assert token.logprob == pytest.approx(row[token.id].item(), abs=tolerance)
            assert list(token.top_logprobs) == pytest.approx(row.topk(3).values.tolist(), abs=tolerance)
            assert (row > row[token.id] + tolerance).sum() < token.rank <= (row > row[token.id] - tolerance).sum()


def check_against_peft(engine, base, adapters, tolerance=1e-3, length=40):
    """The base model and every adapter, in one batch."""
    names, prompt = ["", *adapters], random_ids(length)
    outputs = generate(engine, [sequence(prompt, 3, prompt_from=1, adapter=name) for name in names])
    assert len({output.tokens[0].logprob for output in outputs}) == len(names)
    for name, output in zip(names, outputs, strict=True):
        ids = [prompt[0], *(token.id for token in [*output.prompt_tokens, *output.tokens])]
        expected = oracle_logprobs(oracle(base, adapter=adapters.get(name)), ids)[range(len(ids) - 1), ids[1:]]
        ours = [token.logprob for token in [*output.prompt_tokens, *output.tokens]]
        assert ours == pytest.approx(expected.tolist(), abs=tolerance)


@torch.inference_mode()
def check_pooled(engine, folder, head, prompts, task=None, tolerance=1e-4):
    import transformers

    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    for ids, ours in zip(prompts, pool(engine, prompts, task, activation=False), strict=True):
        assert ours == pytest.approx(model(torch.tensor([ids]))[0].flatten().numpy(), abs=tolerance)
