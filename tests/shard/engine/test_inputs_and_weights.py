"""Embeddings in, hidden states out, and weights that change."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import answer, engine_for, generate, random_ids, ranks_for, replanned, sequence
from tests.support.models import oracle
from tokenloom_proto.errors import InvalidRequest
from tokenloom_shard.engine import reload


@pytest.fixture(scope="module")
def pair(tiny):
    with ranks_for(tiny, 2) as engine:
        yield engine


@pytest.fixture
def retrained(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "new")
    save_file(
        {name: t.flip(-1) for name, t in load_file(tiny / "model.safetensors").items()}, folder / "model.safetensors"
    )
    return folder


def test_embeddings_stand_in_for_tokens_and_key_the_cache(tiny, pair):
    prompt, table = random_ids(70), load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]

    def embedded(ids):
        request = sequence([*ids[:3], *[0] * 60, *ids[63:]])
        request.embeddings.add(start=3, values=table[ids[3:63]].numpy().tobytes())
        return request

    engine, other = replanned(pair, max_batch_prefill_tokens=25), [*prompt[:9], 7, *prompt[10:]]
    outputs = [generate(engine, [request])[0] for request in map(embedded, (prompt, other, prompt))]
    plain = generate(engine, [sequence(prompt), sequence(other)])
    assert [output.cached_tokens for output in outputs] == [0, 0, 64]
    assert list(map(answer, outputs)) == list(map(answer, [*plain, plain[0]]))


def test_hidden_states_match_transformers_through_chunks_and_preemption(tiny, pair):
    engine = replanned(pair, max_batch_prefill_tokens=25, num_pages=4)
    requests = [sequence(random_ids(60, 1), 9), sequence(random_ids(60, 2), 9, prompt_from=30)]
    requests[0].hidden_states = requests[1].hidden_states = True
    for request, output in zip(requests, generate(engine, requests), strict=True):
        ids = [*request.prompt_ids, *(token.id for token in output.tokens[:-1])]
        expected = oracle(tiny).model(torch.tensor([ids])).last_hidden_state[0].detach()
        ours = torch.tensor(np.frombuffer(output.hidden_states, "<f4").reshape(-1, 54))
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert engine.planner.load().preemptions > 0


def test_new_weights_never_meet_the_old_cache(tiny, retrained):
    engine, fresh = engine_for(tiny), engine_for(retrained)
    generate(engine, [sequence(random_ids(70))])
    assert engine.update_weights(str(retrained)) == fresh.info.fingerprint
    (output,) = generate(engine, [sequence(random_ids(70))])
    assert (output.cached_tokens, answer(output)) == (0, answer(generate(fresh, [sequence(random_ids(70))])[0]))


def test_an_update_that_fails_on_one_rank_changes_no_rank(tiny, pair, retrained, monkeypatch):
    def ask():
        return answer(generate(replanned(pair), [sequence(random_ids(9))])[0])

    before, original = ask(), pair.info.fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(reload, "Checkpoint", lambda *_, **__: 1 / 0)  # on rank 0 only
        with pytest.raises(InvalidRequest, match=r"unchanged.*division"):
            pair.update_weights(str(retrained))
    assert ask() == before
    assert pair.update_weights(str(retrained)) != original
    assert ask() != before
    assert (pair.update_weights(str(tiny)), ask()) == (original, before)
