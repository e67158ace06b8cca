"""In every framing, the shard's thinking budget, the reply's grammar and its parser agree on where reasoning ends."""

import re
from types import SimpleNamespace

import pytest

from tests.support.engines import engine_for, generate, sequence
from tests.support.models import add_markers, save_tiny
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.openai.reply_grammar import reply_grammar
from tokenloom_router.dialects.openai.thinking_budget import BudgetBody
from tokenloom_router.prompts.formats.parser import Parser
from tokenloom_router.reply_format import Layout
from tokenloom_router.reply_format.framings import FRAMINGS
from tokenloom_router.reply_format.tool_formats import QWEN
from tokenloom_text.tokenizer import Tokenizer

REASONERS = [framing for framing in FRAMINGS if framing.reasonings]
MODEL = SimpleNamespace(options=SimpleNamespace(default_thinking_budget=3))
WORD_ID = 2915  # " remember"


@pytest.fixture(scope="module", params=["as text", "as tokens"])
def model(request, tmp_path_factory, smol):
    folder = save_tiny(tmp_path_factory.mktemp("m"), tokenizer_from=smol, vocab_size=49280)
    if request.param == "as tokens":
        texts = " ".join(text for framing in REASONERS for text in Layout("possible", framing=framing).strings())
        add_markers(folder, *sorted(set(re.findall(r"<[^<> ]+>|\[[^]]+]", texts))), special=True)
    return engine_for(folder), Tokenizer(folder)


@pytest.mark.parametrize("reasoning", ["begun", "possible"])
def test_the_answer_follows_the_budget(model, reasoning):
    engine, tokenizer = model
    layouts = [Layout(reasoning, framing=framing, text="or_calls", has_budget=True) for framing in REASONERS]
    requests = []
    for layout in layouts:
        request = sequence([5], new=60, top=0, logit_bias={WORD_ID: 100, 2: 50})
        request.stopping.ignore_eos = False
        request.grammar.CopyFrom(reply_grammar(layout, pb.Grammar(regex="42")))
        request.thinking_budget.CopyFrom(BudgetBody().wanted_budget(MODEL, layout))
        if reasoning == "possible":
            request.generated_ids.extend(tokenizer.encode(layout.reasoning_markers.start, False))
        requests.append(request)

    for layout, request, output in zip(layouts, requests, generate(engine, requests), strict=True):
        assert output.finish.reason == pb.FINISH_REASON_EOS, (layout.framing.names, output.finish)
        reply = tokenizer.decode([*request.generated_ids, *(token.id for token in output.tokens[:-1])])
        parser = Parser(layout)
        parser.add(reply, is_last=True)
        sections = [(section.kind, section.text.split()) for section in parser.sections]
        assert sections == [("reasoning", ["remember"] * 3), ("text", ["42"])], reply


def test_a_call_that_ends_reasoning_ends_its_budget():
    layout = Layout("begun", tool_format=QWEN, schemas={"f": {}})
    assert BudgetBody().wanted_budget(MODEL, layout).ends == ["</think>", "<tool_call>"]
