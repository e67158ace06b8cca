"""The prompt of a model whose template knows no tools. `benchmarks/tool_calls.py` measures what a model makes of it."""

import json

import pytest
from pydantic import BaseModel, ConfigDict, Field

from tokenloom_router.prompts.formats.tool_prompt import Habits, with_tools
from tokenloom_router.prompts.templates.chat_template import ChatTemplate
from tokenloom_router.reply_format.tool_formats import GENERIC

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}[assistant]"
ALTERNATING = (
    "{% for m in messages %}{{ raise_exception('Take turns') if m.role != loop.cycle('user', 'assistant') }}"
    "[{{ m.role }}]{{ m.content }}[end]{% endfor %}[assistant]"
)
DROPS_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")


class Search(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: str
    max_hits: int = Field(title="How many to list")


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


def calling(*names):
    calls = [{"id": f"id_{name}", "function": {"name": name, "arguments": {"title": "Zürich"}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(name, content):
    return {"role": "tool", "tool_call_id": f"id_{name}", "content": content}


TOOLS = [tool("search", Search.model_json_schema()), tool("clock", {"type": "object"})]
SYSTEM = {"role": "developer", "content": "It is Monday."}
QUESTION = {"role": "user", "content": "Find it."}
STEPS = [
    [QUESTION],
    [calling("search", "clock"), result("clock", "Noon"), result("search", "{none}")],
    [calling("search"), result("search", "Two hits"), {"role": "user", "content": "Be brief."}],
    [{"role": "assistant", "content": "Two."}, {"role": "user", "content": "Thanks."}],
]


def render(messages, source=PLAIN, tools=TOOLS, forbids_calls=False):
    messages, left = with_tools(GENERIC, Habits(), messages, tools, forbids_calls)
    return ChatTemplate(source, {}).render(messages, {"tools": left or None})


@pytest.mark.parametrize("opening", [[], [SYSTEM]], ids=["no system prompt", "a system prompt"])
@pytest.mark.parametrize("source", [PLAIN, ALTERNATING, DROPS_SYSTEM], ids=["plain", "alternating", "drops system"])
def test_each_prompt_has_the_tools_once_and_begins_with_the_one_before(source, opening):
    messages = list(opening)
    previous = ""
    for step in STEPS:
        messages += step
        prompt = render(messages, source)
        assert prompt.startswith(previous)
        assert prompt.count("How many to list") == 1
        previous = prompt


def test_the_tools_come_before_a_system_prompt_that_may_change():
    before, _, after = render([SYSTEM, QUESTION]).partition(SYSTEM["content"])
    assert "clock" in before
    assert "<tool_call>" in after


def test_calls_are_one_list_and_each_result_names_its_tool():
    prompt = render(STEPS[0] + STEPS[1])
    calls = prompt.rpartition("<tool_call>")[2].partition("</tool_call>")[0]
    assert json.loads(calls) == [call["function"] for call in STEPS[1][0]["tool_calls"]]
    assert "clock has run, and returned:\nNoon" in prompt
    assert "search has run, and returned:\n{none}" in prompt


def test_the_model_is_told_what_follows_results_unless_the_user_says_it():
    assert render(STEPS[0] + STEPS[1]).count("Now answer") == 1
    assert "Now answer" not in render(STEPS[0] + STEPS[2])
    assert "Call a tool" not in render(STEPS[0] + STEPS[1], tools=[])


@pytest.mark.parametrize("messages", [STEPS[0], STEPS[0] + STEPS[1] + STEPS[1]], ids=["question", "results"])
def test_forbidding_calls_changes_only_the_last_words(messages):
    start, _, last_words = render(messages, forbids_calls=True).rpartition("\n\n")
    assert render(messages).startswith(start)
    assert "in plain words" in last_words
    assert "Call a tool" not in last_words


def test_a_tool_is_listed_without_what_says_nothing():
    listed = render([QUESTION]).partition("<tools>\n")[2].splitlines()[0]
    properties = {"title": {"type": "string"}, "max_hits": {"title": "How many to list", "type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": ["title", "max_hits"]}
    assert json.loads(listed) == {"name": "search", "parameters": parameters}
