import math
from array import array
from collections import Counter

import pytest
import torch
import transformers

from tests.support.engines import engine_for, generate, sequence
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.selection import choose_kernels
from tokenloom_shard.sampling.draws import draw_tokens
from tokenloom_shard.sampling.logprobs import score
from tokenloom_shard.sampling.state import Draw, SamplingState
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript

VOCABULARY = 60
EOS_IDS = [2]
PROMPT, GENERATED = [4, 9, 9, 30], [11, 4, 11, 17]


@pytest.fixture(params=["auto", "torch"])
def kernels(request):
    return choose_kernels(request.param, torch.float32, Device())


@pytest.fixture
def logits():
    torch.manual_seed(0)
    return torch.randn(1, VOCABULARY) * 2


def make(stopping=None, **sampling):
    logprobs = pb.Logprobs(top=VOCABULARY, stage=pb.LOGPROB_STAGE_SAMPLED)
    request = pb.Sequence(
        prompt_ids=PROMPT, generated_ids=GENERATED, sampling=sampling, stopping=stopping, logprobs=logprobs
    )
    transcript = Transcript(array("i", PROMPT + GENERATED), PromptLayout(len(PROMPT)))
    return Draw(SamplingState(request, transcript, EOS_IDS, VOCABULARY))


def distribution(kernels, logits, stopping=None, **sampling):
    (token,) = draw_tokens(kernels, logits.clone(), [make(stopping, **{"temperature": 1} | sampling)])[1]()
    logprobs = torch.full((VOCABULARY,), -math.inf)
    logprobs[list(token.top_ids)] = torch.tensor(token.top_logprobs)
    return logprobs


BAD_WORDS = [[8], [17, 20], [11, 17, 22], [4, 17, 24], [*range(1, 30)]]
PROCESSORS = {
    "logit_bias": ({5: 3.0, 9: -100.0}, lambda: transformers.SequenceBiasLogitsProcessor([[[5], 3.0], [[9], -100.0]])),
    "watermark": (
        {"gamma": 0.5, "delta": 2},
        lambda: transformers.WatermarkLogitsProcessor(VOCABULARY, "cpu", 0.5, 2.0),
    ),
    "repetition_penalty": (1.7, lambda: transformers.RepetitionPenaltyLogitsProcessor(1.7)),
    "bad_words": ([{"ids": ids} for ids in BAD_WORDS], lambda: transformers.NoBadWordsLogitsProcessor(BAD_WORDS)),
    "allowed_token_ids": (range(0, 60, 2), lambda: transformers.SuppressTokensLogitsProcessor(list(range(1, 60, 2)))),
    "temperature": (1.6, lambda: transformers.TemperatureLogitsWarper(1.6)),
    "top_k": (20, lambda: transformers.TopKLogitsWarper(20)),
    "top_p": (0.8, lambda: transformers.TopPLogitsWarper(0.8)),
    "min_p": (0.2, lambda: transformers.MinPLogitsWarper(0.2)),
    "typical_p": (0.6, lambda: transformers.TypicalLogitsWarper(0.6)),
}


@pytest.mark.parametrize("names", [*([name] for name in PROCESSORS), list(PROCESSORS)], ids="+".join)
def test_options_mean_what_they_do_in_transformers(kernels, logits, names):
    processors = transformers.LogitsProcessorList(PROCESSORS[name][1]() for name in names)
    expected = processors(torch.tensor([PROMPT + GENERATED]), logits.clone())[0].log_softmax(0)
    ours = distribution(kernels, logits, **{name: PROCESSORS[name][0] for name in names})
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("minimum", [4, 5])
def test_minimum_length(kernels, logits, minimum):
    processor = transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), minimum, [2, 7])
    expected = processor(torch.tensor([PROMPT + GENERATED]), logits.clone())[0].log_softmax(0)
    ours = distribution(kernels, logits, pb.Stopping(min_new_tokens=minimum, stop_token_ids=[7]))
    torch.testing.assert_close(ours, expected)


def test_frequency_and_presence_count_generated_tokens(kernels, logits):
    expected = logits[0].clone()
    expected[[11, 4, 17]] -= torch.tensor([1.25, 0.75, 0.75])
    ours = distribution(kernels, logits, frequency_penalty=0.5, presence_penalty=0.25)
    torch.testing.assert_close(ours, expected.log_softmax(0))


def test_the_repetition_window(kernels, logits):
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([GENERATED[-2:]]), logits.clone())
    ours = distribution(kernels, logits, repetition_penalty=1.7, repeat_last_n=2)
    torch.testing.assert_close(ours, expected[0].log_softmax(0))


def test_tgis_frequency_penalty_counts_shares_of_all_tokens(kernels, logits):
    expected = logits[0] - 2 * torch.bincount(torch.tensor(PROMPT + GENERATED), minlength=VOCABULARY) / 8
    torch.testing.assert_close(distribution(kernels, logits, share_penalty=2), expected.log_softmax(0))


def test_scaled_logprobs_listed_tokens_and_entropy(kernels, logits):
    scaled = make(temperature=2, top_k=1)
    scaled.state.logprobs.CopyFrom(pb.Logprobs(top=1, stage=pb.LOGPROB_STAGE_SCALED, token_ids=[9, 3], entropy=True))
    token, _ = draw_tokens(kernels, logits.repeat(2, 1), [scaled, make()])[1]()
    expected = torch.distributions.Categorical(logits=logits[0] / 2)
    assert list(token.token_logprobs) == pytest.approx(expected.logits[[9, 3]].tolist(), abs=1e-5)
    assert (token.entropy, len(token.top_ids)) == (pytest.approx(expected.entropy().item(), abs=1e-5), 1)


@pytest.mark.parametrize("size", [300, 5001, 49152])
@pytest.mark.parametrize("top", [1, 7, 100])
def test_the_likeliest_tokens_come_in_order_and_ties_go_to_the_lower_id(kernels, size, top):
    torch.manual_seed(0)
    logits = torch.stack([torch.randn(size), torch.randn(size).round(), torch.randn(size) * 0, torch.arange(size) / 99])
    tokens = score(kernels, logits, torch.zeros(4, dtype=torch.int64), [pb.Logprobs(top=top)] * 4)()
    assert [list(token.top_ids) for token in tokens] == logits.argsort(dim=1, descending=True, stable=True)[
        :, :top
    ].tolist()


def test_draws_follow_the_distribution(kernels, logits):
    count, expected = 3000, distribution(kernels, logits, top_k=6).exp()
    tokens = draw_tokens(
        kernels, logits.repeat(count, 1), [make(temperature=1, top_k=6, seed=i) for i in range(count)]
    )[1]()
    seen = Counter(token.id for token in tokens)
    assert set(seen) == set(expected.nonzero()[:, 0].tolist())
    assert sum((seen[i] - count * expected[i]) ** 2 / (count * expected[i]) for i in seen) < 20.5  # p = 0.001


@pytest.mark.parametrize("temperature", [1e-4, 1e-40, 0])
def test_tiny_temperatures_are_greedy(kernels, logits, temperature):
    (token,) = draw_tokens(kernels, logits.clone(), [make(temperature=temperature)])[1]()
    assert (token.id, token.rank) == (logits.argmax(), 1)
    assert math.isfinite(token.logprob)


def test_nan_ends_only_its_own_sequence(tiny):
    engine = engine_for(tiny, kernels="torch")
    engine.runner.network.embedding.data[200] = math.nan
    requests = [sequence([5, 200]), sequence([5, 6], 1), sequence([200, 5], 0, prompt_from=1)]
    reasons = [output.finish.reason for output in generate(engine, requests)]
    assert reasons == [pb.FINISH_REASON_FAILED, pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_FAILED]
    assert engine.planner.load().used_pages == 0
