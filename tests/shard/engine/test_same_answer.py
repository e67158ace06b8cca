"""A sequence's tokens and logprobs are bit-identical whatever the load."""

import pytest

from tests.support.checks import SEEDED, check_same_answer
from tests.support.engines import FLOAT_KERNELS, answer, engine_for, generate, random_ids, sequence

CASES = [
    pytest.param("smol", FLOAT_KERNELS[0], "bfloat16", marks=pytest.mark.slow),
    *[("tiny", kernels, dtype) for kernels in FLOAT_KERNELS for dtype in ("float32", "bfloat16", "float16")],
]


@pytest.mark.parametrize(("model", "kernels", "dtype"), CASES)
def test_alone_crowded_cached_chunked_and_preempted(request, model, kernels, dtype):
    folder = request.getfixturevalue(model)
    check_same_answer(engine_for(folder, kernels=kernels, dtype=dtype))


def test_resuming_from_generated_tokens(tiny):
    (whole,) = generate(engine_for(tiny), [sequence(random_ids(20), 40, **SEEDED)])
    resumed = sequence(random_ids(20), 40, **SEEDED)
    resumed.generated_ids.extend(token.id for token in whole.tokens[:25])
    assert answer(generate(engine_for(tiny), [resumed])[0]) == answer(whole)[25:]


def test_a_cached_prompt_is_computed_again_for_its_logprobs(tiny):
    engine = engine_for(tiny, max_batch_prefill_tokens=23)
    first, second, tail = (generate(engine, [sequence(random_ids(100), prompt_from=i)])[0] for i in (1, 1, 70))
    assert (len(first.prompt_tokens), second.cached_tokens, tail.cached_tokens) == (99, 0, 64)
    assert answer(first) == answer(second)
    assert answer(first)[69:] == answer(tail)


def test_sequences_that_arrive_together_compute_their_prefix_once(tiny):
    engine = engine_for(tiny, max_batch_prefill_tokens=200)
    generate(engine, [sequence(random_ids(320) + random_ids(5, i + 1), 1) for i in range(8)])
    assert engine.planner.load().computed_tokens == 320 + 8 * 5


@pytest.mark.parametrize("own_tokens", [0, 32])  # the first is as with `n`
def test_sequences_that_arrive_together_decode_on_the_same_frames(tiny, monkeypatch, own_tokens):
    engine = engine_for(tiny, max_batch_prefill_tokens=200)
    commit = engine.planner.commit
    steps = []

    def note_frames(plan, results):
        steps.append([tuple(each.allocation.tables[0].frames[:10]) for each in plan if each.allocation])
        return commit(plan, results)

    monkeypatch.setattr(engine.planner, "commit", note_frames)
    generate(engine, [sequence(random_ids(325) + random_ids(own_tokens, i + 1), 6) for i in range(8)])
    fullest = max(steps, key=len)
    assert (len(fullest), len(set(fullest))) == (8, 1)


def test_salts_keep_prefixes_apart(tiny):
    engine, requests = engine_for(tiny), [sequence(random_ids(40)) for _ in range(3)]
    requests[1].cache_salt = requests[2].cache_salt = b"tenant"
    assert [output.cached_tokens for output in generate(engine, requests)] == [0, 0, 32]
