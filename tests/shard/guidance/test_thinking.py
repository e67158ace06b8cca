"""Where a thinking budget ends the reasoning, and that nothing else in the engine can move that place."""

import json
import random

import pytest

from tests.support.drafts import check_unchanged, ids_of
from tests.support.engines import answer, engine_for, generate, random_ids, replanned, sequence
from tests.support.models import add_markers, save_tiny
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.thinking import CHARACTER_TOKENS, ThinkingBudget
from tokenloom_text.tokenizer import Tokenizer

# One token; plain text; both kinds; and text whose characters each take several tokens.
ENDS = ["</think>", "\n</thought>", "<|end|><|start|>assistant", "◁/think▷"]
each_end = pytest.mark.parametrize("end", ENDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol):
    folder = save_tiny(tmp_path_factory.mktemp("m"), tokenizer_from=smol, vocab_size=49161)
    return add_markers(folder, "<think>", "</think>", "<|end|>", "<|start|>")


@pytest.fixture(scope="module")
def loaded(folder):
    return engine_for(folder)


@pytest.fixture
def engine(loaded):
    return replanned(loaded)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


def budgeted(max_tokens, end="</think>", starts=(), new=30, grammar=None, **sampling):
    request = sequence(random_ids(40), new, **{"temperature": 1} | sampling)
    request.thinking_budget.CopyFrom(pb.ThinkingBudget(max_tokens=max_tokens, starts=starts, ends=[end]))
    if grammar:
        request.grammar.CopyFrom(grammar)
        request.stopping.ignore_eos = False
    return request


def thought_and_digits(end):
    thought = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": end}
    node = {"type": "sequence", "elements": [thought, {"type": "regex", "pattern": "[0-9]{3}"}]}
    return pb.Grammar(structural_tag=json.dumps({"type": "structural_tag", "format": node}))


def byte_token(tokenizer, byte):
    return next(id_ for id_ in range(400) if tokenizer.token_bytes(id_) == bytes([byte]))


def due_after(pieces, max_tokens, starts=(), ends=("</t>",), num_drafts=0):
    """Gives the text of the token that is due after a reply whose tokens have these bytes."""
    vocabulary = [b"</", b"t>", *pieces]
    asked = pb.ThinkingBudget(max_tokens=max_tokens, starts=starts, ends=ends)
    budget = ThinkingBudget(asked, [0, 1], vocabulary.__getitem__)
    tokens = list(range(2, len(vocabulary)))
    num_settled = len(tokens) - num_drafts
    for count in range(num_settled + 1):
        budget.read(tokens[:count], 0)
    due = budget.due_token(tokens[num_settled:])
    return None if due is None else vocabulary[due]


@pytest.mark.parametrize(
    ("reply", "max_tokens", "starts", "due"),
    [
        (b"a|b", 3, [], None),
        (b"a|b|c", 3, [], b"</"),
        (b"a|b|c|</", 3, [], b"t>"),
        (b"a|b|c|</|t>", 3, [], None),
        (b"a|b|.</", 3, [], b"t>"),  # the model has begun the end by itself
        (b".<|/|t|>x|y|z", 5, [], None),  # and here has written it, with other tokens
        (b"a|<call>|b|c", 3, [], None),  # another end
        (b"a|b|\xe2", 3, [], None),
        (b"a|b|\xe2|\x82", 3, [], None),
        (b"a|b|\xe2|\x82|\xac", 3, [], b"</"),
        (b"a|b|\x82", 3, [], b"</"),  # no token could mend this one
        (b"\n|<|t>|a", 2, ["<t>"], None),
        (b"\n|<|t>|a|b", 2, ["<t>"], b"</"),
        (b"<u>", 0, ["<t>", "<u>"], b"</"),
        (b"<t", 0, ["<t>"], None),
        (b"a|<t>|b|c", 1, ["<t>"], None),  # reasoning comes first, or not at all
        (b"<t></t>|<t>|a", 0, ["<t>"], None),
    ],
)
def test_the_token_that_is_due_is_the_same_after_tokens_and_after_drafts(reply, max_tokens, starts, due):
    pieces = reply.split(b"|")
    for num_drafts in range(len(pieces) + 1):
        assert due_after(pieces, max_tokens, starts, ["</t>", "<call>"], num_drafts) == due


def test_any_reply_ends_its_reasoning_once_and_in_time():
    rng = random.Random(0)
    for _ in range(300):
        max_tokens, pieces = rng.randrange(6), []
        while b"</t>" not in b"".join(pieces):
            due = due_after(pieces, max_tokens)
            assert due is None or len(pieces) >= max_tokens
            pieces.append(due or rng.choice([b"a", b"<", b"</", b"/t", b"t", b">", b"\xc3", b"\xa9", b""]))
        assert len(pieces) <= max_tokens + CHARACTER_TOKENS + 2
        assert due_after([*pieces, b"</"], max_tokens) is None


@each_end
@pytest.mark.parametrize("max_tokens", [0, 7])
def test_the_end_follows_the_tokens_that_the_model_would_have_drawn(engine, tokenizer, end, max_tokens):
    free, cut = generate(engine, [budgeted(1000, end), budgeted(max_tokens, end)])
    end_ids = tokenizer.encode(end, False)
    assert answer(free) == answer(generate(engine, [sequence(random_ids(40), 30, temperature=1)])[0])
    assert answer(cut)[:max_tokens] == answer(free)[:max_tokens]
    assert ids_of(cut)[max_tokens:][: len(end_ids)] == end_ids
    assert tokenizer.decode(ids_of(cut)).count(end) == 1
    assert cut.tokens[max_tokens].logprob < -1  # the model's own


@each_end
def test_a_grammar_goes_on_after_a_whole_character(engine, tokenizer, end):
    bias = {byte_token(tokenizer, 0xE2): 50, byte_token(tokenizer, 0x82): 40}
    requests = [budgeted(count, end, grammar=thought_and_digits(end), logit_bias=bias) for count in range(7)]
    for count, output in enumerate(generate(engine, requests)):
        thought, _, digits = tokenizer.decode(ids_of(output)[:-1]).partition(end)
        assert (output.finish.reason, len(digits), digits.isdigit()) == (pb.FINISH_REASON_EOS, 3, True)
        assert thought in ("₂" * (count // 3), "₂" * -(-count // 3))  # its first byte may also begin the end


def test_a_character_that_is_never_finished_is_not_waited_for_long(engine, tokenizer):
    (output,) = generate(engine, [budgeted(2, logit_bias={byte_token(tokenizer, 0xE2): 100})])
    assert ids_of(output).index(tokenizer.token_id("</think>")) == 2 + CHARACTER_TOKENS


def test_the_end_beats_bans_but_not_a_grammar(engine, tokenizer):
    end_id = tokenizer.token_id("</think>")
    banned = budgeted(2, new=4, allowed_token_ids=[50], bad_words=[pb.TokenIds(ids=[end_id])])
    forced, digits = generate(engine, [banned, budgeted(2, grammar=pb.Grammar(regex="[0-9]{9}"))])
    assert ids_of(forced) == [50, 50, end_id, 50]
    assert digits.finish.reason == pb.FINISH_REASON_EOS and tokenizer.decode(ids_of(digits), True).isdigit()


@pytest.mark.parametrize("has_grammar", [False, True])
def test_the_answer_is_the_same_with_drafts_overlap_preemption_and_resumption(engine, monkeypatch, has_grammar):
    def requests():
        grammars = {end: thought_and_digits(end) if has_grammar else None for end in ENDS}
        return [budgeted(28 + seed, end, new=50, grammar=grammars[end], seed=seed) for seed, end in enumerate(ENDS)]

    alone = [generate(engine, [request])[0] for request in requests()]
    expected = list(map(answer, alone))
    assert check_unchanged(engine, requests()).accepted_tokens > 50
    tight = replanned(engine, num_pages=5)
    assert list(map(answer, generate(tight, requests()))) == expected
    assert tight.load().preemptions > 0
    for count in range(27, 33):  # before the end, within it and after it
        resumed = requests()
        for request, output in zip(resumed, alone, strict=True):
            request.generated_ids.extend(ids_of(output)[:count])
        assert list(map(answer, generate(replanned(engine), resumed))) == [tokens[count:] for tokens in expected]
    monkeypatch.setattr(engine.runner.kernels, "overlaps", True)
    assert list(map(answer, generate(replanned(engine), requests()))) == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "ends"),
        ({"ends": ["a"] * 17}, "ends"),
        ({"ends": ["a" * 257]}, "ends"),
        ({"ends": ["\x04"]}, "ends"),  # this vocabulary has no token for that byte
        ({"ends": ["a"], "starts": [" "]}, "starts"),
    ],
)
def test_bad_markers_end_only_their_sequence(engine, fields, named):
    request = sequence([5])
    request.thinking_budget.CopyFrom(pb.ThinkingBudget(**fields))
    bad, good = generate(engine, [request, sequence([5])])
    assert bad.finish.reason == pb.FINISH_REASON_INVALID and f"thinking_budget.{named}" in bad.finish.message
    assert len(good.tokens) == 8
