"""Histories as agents make them, under templates that are as strict as real ones."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tools import TOOLS
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.templates.chat_template import ChatTemplate, TemplateRefused, media_mark

WRITES_CALLS = "{% for c in m.tool_calls %} call {{ c.function.arguments | tojson }}{% endfor %}"


def template(refuses="false", drops="false", calls=WRITES_CALLS, start=""):
    """`refuses` and `drops` are conditions on a message `m`, which follows the message `before`."""
    return ChatTemplate(
        f"{start}{{% for m in messages %}}{{% set before = loop.previtem or {{}} %}}"
        f"{{{{ raise_exception('No') if {refuses} }}}}{{% if not ({drops}) %}}"
        f"[{{{{ m.role }}}}]{{{{ m.content }}}}{calls}{{% endif %}}{{% endfor %}}"
        "{{ '[assistant]' if add_generation_prompt }}",
        {},
    )


LATE_SYSTEM = "m.role in ['system', 'developer'] and not loop.first"
NO_USER = "{{ raise_exception('No query') if not messages | selectattr('role', 'eq', 'user') | list }}"
OUT_OF_TURN = (
    "(m.role == 'user' and before.role in ['user', 'tool']) or (m.role == 'tool') != (before.tool_calls is defined)"
    " and [before.role, m.role] != ['tool', 'tool'] or (m.role == 'assistant' and before.role not in ['user', 'tool'])"
)
TAKES_OBJECTS = (
    "{% for c in m.tool_calls %}{% for pair in c.function.arguments | items %} {{ pair }}{% endfor %}{% endfor %}"
)
FIRST_CALL = "{% if m.tool_calls %} call {{ m.tool_calls[0].function.arguments }}{% endif %}"
EMPTY = "m.role in ['user', 'assistant'] and not m.content and not m.tool_calls"
TEMPLATES = {
    "takes anything": template(),
    "refuses late systems": template(LATE_SYSTEM, start=NO_USER, calls=TAKES_OBJECTS),
    "drops late systems": template(drops=LATE_SYSTEM),
    "has no system role": template("m.role == 'system'"),
    "drops every system": template(drops="m.role == 'system'"),
    "takes turns": template(f"({LATE_SYSTEM}) or {OUT_OF_TURN} or ({EMPTY})"),
    "writes one call": template("m.tool_calls and m.content and m.thinking", calls=FIRST_CALL),
    "drops stray results": template(drops="m.role == 'tool' and not before.tool_calls and before.role != 'tool'"),
}
ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant"}


def history(letters):
    """Makes a message of each letter, and returns them with the texts that the prompt must have.

    Beside those of `ROLES`, which are empty in lower case: C is a call, R one with text and reasoning, P two calls,
    X a call that was cut short, L one whose arguments are a list, and T a result.
    """
    messages, texts, ids = [], [], []
    for index, letter in enumerate(letters):
        text = f"<{index}>"
        if letter.upper() in ROLES:
            message = {"role": ROLES[letter.upper()], "content": text if letter.isupper() else ""}
        elif letter == "T":
            message = {"role": "tool", "content": text, "tool_call_id": ids.pop() if ids else "gone"}
        else:
            cut, whole, other = '{"city": "' + text, {"city": text}, {"city": f"<{index}b>"}
            arguments = {"X": [cut], "L": [[text]], "P": [whole, other]}.get(letter, [whole])
            ids = [f"{index}-{number}" for number in range(len(arguments))]
            calls = [{"id": i, "function": {"name": "f", "arguments": a}} for i, a in zip(ids, arguments, strict=True)]
            message = {"role": "assistant", "content": "", "tool_calls": calls}
            if letter == "R":
                message |= {"content": "So", "reasoning": "Hm", "thinking": "Hm"}
        messages.append(message)
        texts += re.findall(r"<\w+>", json.dumps(message))
    return messages, texts


def render(name, letters, **options):
    return TEMPLATES[name].render(history(letters)[0], {"tools": TOOLS, "add_generation_prompt": True}, **options)


def reminder(text):
    return f"<system-reminder>\n{text}\n</system-reminder>"


@pytest.mark.parametrize(
    ("name", "letters", "expected"),
    [
        ("refuses late systems", "SDU", "[system]<0>\n\n<1>[user]<2>"),
        ("refuses late systems", "SUS", f"[system]<0>[user]<1>\n\n{reminder('<2>')}"),
        ("refuses late systems", "S", "[system]<0>[user]..."),
        ("drops late systems", "UADU", f"[user]<0>[assistant]<1>[user]{reminder('<2>')}\n\n<3>"),
        ("drops late systems", "UAS", f"[user]<0>[assistant]<1>[user]{reminder('<2>')}"),
        ("drops late systems", "UCTS", f'[user]<0>[assistant] call {{"city": "<1>"}}[tool]<2>\n\n{reminder("<3>")}'),
        ("has no system role", "SSU", "[user]<0>\n\n<1>\n\n<2>"),
        ("takes turns", "AUUaU", "[user]...[assistant]<0>[user]<1>\n\n<2>[assistant]...[user]<4>"),
        ("drops stray results", "UT", "[user]<0>[user]<tool-result>\n<1>\n</tool-result>"),
        (
            "writes one call",
            "UPTT",  # the results are in the other order
            "[user]<0>[assistant] call {'city': '<1b>'}[tool]<2>[assistant] call {'city': '<1>'}[tool]<3>",
        ),
    ],
    ids=lambda value: value if "[" not in value else "",
)
def test_a_shape_that_the_template_refuses_or_drops_is_repaired(name, letters, expected):
    assert render(name, letters) == expected + "[assistant]"


INPUTS = st.text("SDUUuT", min_size=1, max_size=4)
ANSWERS = st.text("AAaCRPXL", min_size=1, max_size=2)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=60)
@given(st.text("SD", max_size=2), st.lists(st.tuples(ANSWERS, INPUTS), max_size=3), INPUTS)
def test_no_history_fails_or_loses_text_and_each_prompt_begins_the_next(name, opening, turns, question):
    letters = opening + question + "U"
    previous = ""
    for turn in [(), *turns]:
        letters += "".join(turn)
        messages, texts = history(letters)
        prompt = render(name, letters)
        assert [text for text in texts if prompt.count(text) != 1] == []
        assert prompt.startswith(previous)
        spoken = [message["content"] for message in messages if message["content"].startswith("<")]
        assert sorted(spoken, key=prompt.index) == spoken  # media are matched with their marks by order
        previous = prompt


@settings(max_examples=100)
@given(st.text("SDUAuaCRPXLT", min_size=1, max_size=8))
def test_a_template_without_limits_gets_every_history_as_it_is(letters):
    variables = {"tools": TOOLS, "add_generation_prompt": True}
    assert render("takes anything", letters) == TEMPLATES["takes anything"].render_as_is(history(letters)[0], variables)


@pytest.mark.parametrize("name", ["refuses late systems", "drops late systems", "takes turns"])
def test_a_regular_history_is_not_touched(name):
    variables = {"tools": TOOLS, "add_generation_prompt": True}
    assert render(name, "SUAUPTTCTAU") == TEMPLATES[name].render_as_is(history("SUAUPTTCTAU")[0], variables)


HOISTS_LAST_SYSTEM = "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
ALTERNATES = "(m.role == 'user') != (loop.index is odd)"


@pytest.mark.parametrize(
    ("strict", "letters", "expected"),
    [
        (template(drops="m.role == 'system'", start=HOISTS_LAST_SYSTEM), "UASU", "<2>[user]<0>[assistant]<1>[user]<3>"),
        (template(ALTERNATES), "USU", "[user]<0>[system]<1>[user]<2>"),
        (template("loop.last and m.role == 'system'"), "SCT", '[system]<0>[assistant] call {"city": "<1>"}[tool]<2>'),
    ],
    ids=["a late system", "a system between users", "no user"],
)
def test_a_history_that_the_template_takes_is_not_touched_although_one_like_it_fails(strict, letters, expected):
    assert strict.render(history(letters)[0], {"tools": TOOLS}) == expected


def test_a_history_is_repaired_already_if_its_next_turn_would_fail():
    asked, continued = (template(ALTERNATES).render(history(letters)[0], {}) for letters in ("US", "USAU"))
    assert asked == f"[user]<0>\n\n{reminder('<1>')}" and continued.startswith(asked)


def test_a_first_call_survives_a_template_that_takes_the_first_message_for_the_users():
    greedy = template(drops="loop.first", start="[user]{{ messages[0].content }}")
    assert greedy.render(history("CT")[0], {"tools": TOOLS}) == '[user]...[assistant] call {"city": "<0>"}[tool]<1>'


def test_a_stray_result_survives_a_template_that_does_not_count_it_as_a_turn():
    strict = template("m.role == 'assistant' and before.role == 'tool' and not messages[loop.index0 - 2].tool_calls")
    assert "[user]<tool-result>\n<2>" in strict.render(history("UATAU")[0], {"tools": TOOLS})


def test_a_repaired_history_can_be_continued():
    assert render("takes turns", "SSUAA", leave_open=True) == "[system]<0>\n\n<1>[user]<2>[assistant]<3>\n\n<4>"


def test_a_system_prompt_that_is_written_only_before_a_last_question_survives_a_call():
    source = (
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
        "{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content }}" + WRITES_CALLS + "{% endfor %}"
    )
    asked, answered = (ChatTemplate(source, {}).render(history(letters)[0], {}) for letters in ("SU", "SUCT"))
    assert asked == "[user]<0>\n\n<1>" and answered.startswith(asked)


def test_a_template_that_insists_on_reasoning_gets_an_empty_one():
    strict = template("m.role == 'assistant' and m.reasoning_content is not string")
    assert strict.render(history("UAU")[0], {}) == "[user]<0>[assistant]<1>[user]<2>"


def test_an_image_in_a_result_is_kept_by_a_template_that_knows_images_only_from_the_user():
    source = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'user' and m.content is not string %}"
        "{% for p in m.content %}{{ p.text or '(<image>)' }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    question, call, result = history("UCT")[0]
    shown = {"content": "See" + media_mark("image")}
    modalities = {"image": pb.Modality(marker="<image>", framed="{<image>}")}
    prompt = ChatTemplate(source, {}).render([question | shown, call, result | shown], {}, modalities=modalities)
    assert prompt == "[user]See(<image>)[assistant][tool]See{<image>}"


@pytest.mark.parametrize(
    ("known", "asked", "given"),
    [
        (["low", "medium", "high"], "max", "high"),
        (["low", "medium", "high"], "none", "low"),
        (["low", "medium", "xhigh"], "high", "xhigh"),
        (["none", "high"], "low", "high"),
        (["none", "high"], "none", "none"),
        ([], "high", ""),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(known, asked, given):
    check = f"{{{{ raise_exception('No') if reasoning_effort is defined and reasoning_effort not in {known} }}}}"
    picky = template(start=check + "{{ reasoning_effort }}")
    assert picky.render(history("U")[0], {"reasoning_effort": asked}) == f"{given}[user]<0>"
    with pytest.raises(TemplateRefused):
        picky.render(history("U")[0], {"reasoning_effort": "misspelt"})
