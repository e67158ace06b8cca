"""All that the `anthropic` and `openai` SDKs, and gateways, can leave in a history."""

import base64
import collections.abc
import json
import re
import typing

import anthropic
import openai
import pytest
import typing_extensions

from tests.support.server import Server
from tests.support.tools import PLACE, QUESTION, TEMPLATES, save_tool_model
from tokenloom_router.dialects.anthropic.body import CountBody

CONTEXT = 1024
TEXT = "Zebra"
ANSWER = {"role": "assistant", "content": "Yes"}
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}}
NOTE = "[Left out, since this model cannot read it: "
BILLING = "x-anthropic-billing-header: cc_version=2.1.{}; cc_entrypoint=cli;"


@pytest.fixture(scope="module")
def host(tmp_path_factory, smol):
    """Its template refuses a system message that is not the first, and it takes only text."""
    check = "{{ raise_exception('Late') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
    source = check + "{{ reasoning_effort }}" + TEMPLATES["hermes"]
    with Server(
        save_tool_model(tmp_path_factory.mktemp("host"), smol, source), "--max-total-tokens", CONTEXT
    ) as server:
        yield server


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def use(name="weather"):
    return assistant({"type": "tool_use", "id": "t1", "name": name, "input": {}})


def result(*content, **fields):
    return user({"type": "tool_result", "tool_use_id": "t1", "content": list(content), **fields})


def tool(name, **fields):
    return {"name": name, "input_schema": PLACE, **fields}


def chat_prompt(host, messages, **fields):
    reply = host.post("/chat_tokenize", messages=messages, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["templated_text"]


def messages_prompt(host, messages, **fields):
    """Messages has no route that shows a prompt, so this has the server count it, and show that of its chat body."""
    body = {"messages": messages, **fields}
    counted = host.post("/v1/messages/count_tokens", **body)
    assert counted.status_code == 200, counted.text
    prompt = chat_prompt(host, **CountBody.parse(body).as_chat())
    assert host.post("/tokenize", prompt=prompt).json()["count"] == counted.json()["input_tokens"]
    return prompt


def refusal(host, path, messages, **fields):
    reply = host.post(path, messages=messages, max_tokens=1, **fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def samples(kind):
    """Returns values of one of the SDKs' types, among which each branch of each union within it appears."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        wanted = {name: hint for name, hint in hints.items() if "Required[" in str(hint) or name in OPTIONAL_FIELDS}
        choices = {name: samples(hint) for name, hint in wanted.items()}
        count = max(map(len, choices.values()), default=1)
        return [{name: values[index % len(values)] for name, values in choices.items()} for index in range(count)]
    if origin in (typing_extensions.Required, typing.Annotated):
        return samples(arguments[0])
    if origin is typing.Literal:
        return [arguments[0]]
    if origin in (list, collections.abc.Iterable):
        return [[value] for value in samples(arguments[0])]
    if origin is dict:
        return [{"city": TEXT}]
    if origin in (typing.Union, type(str | int)):
        return [value for branch in arguments for value in samples(branch)]
    return {str: [TEXT], int: [1], bool: [False], object: [TEXT]}.get(kind, [])  # not the replies' own classes


OPTIONAL_FIELDS = ("content", "tool_calls", "function_call")
BLOCKS = [*samples(anthropic.types.ContentBlockParam), *samples(anthropic.types.beta.BetaContentBlockParam)]
# The blocks that have no text for the model: it is encrypted, or says what Anthropic's servers did.
SILENT = {"redacted_thinking", "fallback", "mcp_tool_listing", "tool_addition", "tool_removal"}


@pytest.mark.parametrize("kind", sorted({block["type"] for block in BLOCKS}))
def test_every_block_of_the_anthropic_sdk_is_read_or_noted_or_has_nothing_to_read(host, kind):
    for block in {json.dumps(block): block for block in BLOCKS if block["type"] == kind}.values():
        text = json.dumps(block)
        prompt = messages_prompt(host, [*QUESTION, user(block), ANSWER, *QUESTION])
        is_unreadable = re.search('"(image|base64|file|container_upload)"|"type": "url"', text)
        if kind.endswith("_tool_result") and kind != "mcp_tool_result":
            assert "encrypted_content" not in prompt and json.dumps(block["content"]).count('"type"') == prompt.count(
                '"type"'
            )
        elif is_unreadable:
            assert NOTE in prompt, block
        elif kind not in SILENT:
            assert TEXT in prompt.replace(f"tool {TEXT}\n", "") and NOTE not in prompt, block
        else:
            assert NOTE not in prompt, block


def test_every_tool_of_the_anthropic_sdk_is_offered_or_left_unused_or_refused_by_name(host):
    plain = messages_prompt(host, QUESTION)
    tools = [*samples(anthropic.types.ToolUnionParam), *samples(anthropic.types.beta.BetaToolUnionParam)]
    assert len(tools) > 30
    for one in tools:
        if "type" not in one:
            assert TEXT in messages_prompt(host, QUESTION, tools=[one])
        elif re.match("bash|computer|text_editor|memory|browser", one["type"]):  # the client would run these
            assert one["type"] in refusal(host, "/v1/messages", QUESTION, tools=[one])
        else:
            assert messages_prompt(host, QUESTION, tools=[one]) == plain
            for choice in ({"type": "any"}, {"type": "tool", "name": one.get("name", "")}):
                assert f"forces {one['type']}" in refusal(
                    host, "/v1/messages", QUESTION, tools=[one], tool_choice=choice
                )


def test_every_message_of_the_openai_sdk_is_read_or_noted(host):
    messages = samples(openai.types.chat.ChatCompletionMessageParam)
    assert {message["role"] for message in messages} >= {"developer", "function", "tool"}
    for message in messages:
        prompt = chat_prompt(host, [*QUESTION, message, ANSWER, *QUESTION])
        is_unreadable = re.search('"(image_url|input_audio|file)"', json.dumps(message))
        assert (NOTE if is_unreadable else TEXT) in prompt, message


def data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def file(**fields):
    return {"type": "file", "file": fields}


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}


HIDDEN = {"type": "reasoning.encrypted", "data": "secret"}
CUSTOM_CALL = {"id": "a", "type": "custom", "custom": {"name": "patch", "input": "+ a"}}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (ANSWER | {"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}, HIDDEN]}, "(Hm)Yes"),
        (ANSWER | {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hm"}]}, "(Hm)Yes"),
        (ANSWER | {"reasoning": "Hm", "reasoning_details": [{"text": "Hm"}]}, "\n(Hm)Yes"),
        (ANSWER | {"reasoning": HIDDEN, "function_call": None, "refusal": None, "audio": None}, "\nYes"),
        (ANSWER | {"thinking_blocks": [{"type": "thinking", "thinking": "Hm", "signature": "s"}]}, "(Hm)Yes"),
        (assistant({"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, "Yes"), "(Hm)Yes"),
        (assistant({"type": "reasoning", "text": "Hm"}, {"type": "output_text", "text": "Yes"}), "(Hm)Yes"),
        (assistant({"type": "redacted_thinking", "data": "secret"}, {"type": "refusal", "refusal": "No"}), "\nNo<"),
        (ANSWER | {"function_call": {}}, "\nYes<|im_end|>"),
        (ANSWER | {"function_call": {"name": "", "arguments": ""}}, "\nYes<|im_end|>"),
        (assistant({"type": "text", "text": None}, "Yes"), "assistant \nYes<"),
        ({"role": "assistant", "content": None, "refusal": "No"}, "\nNo<"),
        ({"role": "assistant", "audio": {"id": "a", "transcript": "Said"}}, "\nSaid<"),
        ({"role": "assistant", "audio": {"id": "a"}}, NOTE + "`audio`]"),
        ({"role": "assistant", "content": [], "tool_calls": []}, "assistant \n<|im_end|>"),
        ({"role": "assistant", "tool_calls": [CUSTOM_CALL]}, '{"name": "patch", "arguments": {"input": "+ a"}}'),
        (called("{}") | {"content": [{"type": "tool_use", "id": "a"}]}, "assistant \n<tool_call>"),
        (called('{"city": "Par'), "Par"),
        (called("null"), '"arguments": {}'),
        ({"role": "tool", "content": {"degrees": 31}}, '{"degrees": 31}'),
        ({"role": "tool", "content": [{"degrees": 31}]}, '[{"degrees": 31}]'),
        (user(file(filename="a.py", file_data=data_url("text/x-python", "é = 1".encode()))), "a.py:\né = 1"),
        (user(file(filename="a.pdf", file_data=data_url("application/pdf", b"%PDF-1.4"))), NOTE + "`file` a.pdf]"),
        (user(file(file_data=data_url("image/png", b"png"))), NOTE + "`image`]"),
        (user({"type": "document", "source": {"type": "text", "data": "Words"}, "title": "T"}), "T:\nWords"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_gateways_add_to_chat_is_read(host, message, expected):
    prompt = chat_prompt(host, [*QUESTION, message, *QUESTION])
    assert expected in prompt and "secret" not in prompt


def test_an_older_function_call_is_a_tool_call_with_its_result(host):
    call = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"x": 1}'}}
    prompt = chat_prompt(host, [*QUESTION, call, {"role": "function", "name": "f", "content": "31"}])
    assert '{"name": "f", "arguments": {"x": 1}}' in prompt and "<|im_start|>tool call00001\n31" in prompt


IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("path", "content", "named"),
    [
        ("/v1/messages", PNG, "Could not process image: `messages` has image input, but this model takes only text"),
        ("/v1/messages", PDF, "cannot be read here: `PDF document`"),
        ("/v1/messages", {"type": "image", "source": {"type": "file", "file_id": "f"}}, "`image by file_id`"),
        ("/v1/messages", {"type": "hologram"}, "`hologram`"),
        ("/v1/chat/completions", IMAGE_PART, "has image input, but this model takes only text"),
        ("/v1/chat/completions", file(file_id="file-1"), "`file` file-1"),
        ("/v1/chat/completions", {"type": "hologram"}, "`hologram`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_only_in_the_newest_question(host, path, content, named):
    reminder = {"role": "system", "content": "Be brief"}
    for after in ([], [reminder], [ANSWER]):
        assert named in refusal(host, path, [user(content), *after])
    if path == "/v1/messages":
        histories = [[*QUESTION, use(), result(content)], [*QUESTION, use(), result(), user(content)]]
    else:
        returned = {"role": "tool", "tool_call_id": "a", "content": [content]}
        histories = [[*QUESTION, called("{}"), returned], [*QUESTION, called("{}"), returned, user(content)]]
    for messages in [*histories, [user(content), ANSWER, *QUESTION], [user(content), *QUESTION]]:
        assert host.post(path, messages=messages, max_tokens=1).status_code == 200


def test_a_refused_question_that_codex_keeps_does_not_fail_the_next(host):
    def status(*messages):
        return host.post("/v1/responses", input=messages, max_output_tokens=1).status_code

    shown = user({"type": "input_image", "image_url": IMAGE_PART["image_url"]["url"]})
    assert [status(shown), status(shown, *QUESTION), status(shown, *QUESTION, shown)] == [400, 200, 400]


def test_a_block_that_only_chat_knows_is_read_as_there(host):
    assert TEXT in messages_prompt(host, [user({"type": "input_text", "text": TEXT})])


def test_a_server_that_asks_for_no_key_keeps_the_responses_of_each_key_apart(host):
    path = "/v1/responses/" + host.post("/v1/responses", input="Hi", max_output_tokens=1).json()["id"]
    assert [host.http.get(path, headers=headers).status_code for headers in ({}, {"x-api-key": "mine"})] == [200, 404]


def test_a_compaction_replaces_what_is_before_it_unless_it_failed(host):
    def prompt(summary):
        said = assistant({"type": "compaction", "content": summary}, {"type": "text", "text": "Next"})
        return messages_prompt(host, [user({"type": "text", "text": "Old"}), said, *QUESTION], system="Rules")

    assert re.findall("Rules|Old|Short|Next", prompt("Short")) == ["Rules", "Short", "Next"]
    assert re.findall("Rules|Old|Short|Next", prompt(None)) == ["Rules", "Old", "Next"]


def test_a_system_message_may_expire_and_may_set_the_effort(host):
    passing = {"role": "system", "content": TEXT, "clear_at": "next_user_message"}
    assert TEXT in messages_prompt(host, [*QUESTION, passing])
    assert TEXT not in messages_prompt(host, [*QUESTION, passing, ANSWER, *QUESTION])
    harder = {"role": "system", "output_config": {"effort": "max"}}
    assert messages_prompt(host, [*QUESTION, harder], output_config={"effort": "low"}).startswith("max<")


def test_deferred_tools_are_offered_once_the_history_refers_to_them(host):
    def offered(*messages, more=(), **fields):
        tools = [tool("tool_a"), tool("tool_b", defer_loading=True), *more]
        first_line = messages_prompt(host, [*QUESTION, *messages], tools=tools, **fields).partition("\n")[0]
        return "".join(re.findall(r"tool_(\w)", first_line))

    def change(kind, **fields):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": fields}]}

    assert offered() == "a"
    assert offered(use("search"), result({"type": "tool_reference", "tool_name": "tool_b"})) == "ab"
    assert offered(tool_choice={"type": "tool", "name": "tool_b"}) == "ab"
    assert offered(more=[{"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}]) == "ab"
    assert offered(change("addition", type="tool_reference", name="tool_b")) == "ab"
    added = change("addition", type="tool_definition", definition=tool("tool_c"))
    assert offered(added, change("removal", type="tool_reference", name="tool_a")) == "c"


def test_claude_codes_second_turn_finds_the_first_in_the_cache(host):
    def ask(number, messages):
        client = anthropic.Anthropic(base_url=host.url, api_key="none", max_retries=0)
        with client:
            return client.beta.messages.create(
                model="tgi",
                max_tokens=2,
                betas=["claude-code-20250219", "context-management-2025-06-27"],
                system=[{"type": "text", "text": text} for text in (BILLING.format(number), "Work well. " * 60)],
                messages=messages,
                tools=[tool("Read"), tool("Later", defer_loading=True), {"type": "web_search_20250305", "name": "w"}],
                metadata={"user_id": "{}"},
                thinking={"type": "adaptive", "display": "omitted"},
                context_management={"edits": [{"type": "clear_thinking_20251015"}, {"type": "compact_20260112"}]},
                output_config={"effort": "high"},
            ).usage

    opening = [*QUESTION, {"role": "system", "content": "# Environment"}]
    first = ask(1, opening)
    second = ask(2, [*opening, use("Read"), result(PNG)])
    assert second.cache_read_input_tokens > 0.9 * (first.input_tokens + first.cache_read_input_tokens)


@pytest.mark.parametrize(
    "contents",
    [
        [BILLING, "Rules"],
        [BILLING + "\nRules"],
        [BILLING + "Rules"],
        ["x-anthropic-billing-header: anything\n\nRules"],
        [[{"type": "text", "text": BILLING}, {"type": "text", "text": "Rules"}]],
    ],
)
def test_the_billing_header_is_dropped_wherever_a_gateway_puts_it(host, contents):
    systems = [{"role": "system", "content": content} for content in contents]
    assert chat_prompt(host, [*systems, *QUESTION]) == chat_prompt(
        host, [{"role": "system", "content": "Rules"}, *QUESTION]
    )
    assert BILLING in chat_prompt(host, [{"role": "user", "content": BILLING}])


def test_an_overflow_is_reported_as_claude_code_reads_it(host):
    def overflow(num_words):
        messages = [{"role": "user", "content": " the" * num_words}]
        message = refusal(host, "/v1/messages", messages, stream=True)
        return tuple(map(int, re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", message).groups()))

    counted = host.post("/v1/messages/count_tokens", messages=[{"role": "user", "content": " the" * 2000}])
    overhead = counted.json()["input_tokens"] - 2000
    assert overflow(2000) == (2000 + overhead, CONTEXT)
    assert overflow(CONTEXT - overhead) == (CONTEXT, CONTEXT - 1)  # no room for a reply
    at_least, maximum = overflow(100_000)  # too long to be tokenized
    assert maximum == CONTEXT < at_least <= 100_000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_keeps_to_its_budget_and_comes_back_even_if_it_is_not_shown(host, stream, display):
    fields = {
        "model": "tgi",
        "messages": QUESTION,
        "max_tokens": 12,
        "thinking": {"type": "enabled", "budget_tokens": 3, "display": display},
        "extra_body": {"logit_bias": {"2915": 100}, "chat_template_kwargs": {"opens": True}},  # " remember"
    }
    with anthropic.Anthropic(base_url=host.url, api_key="none", max_retries=0) as client:
        if stream:
            with client.messages.stream(**fields) as events:
                thought, said = events.get_final_message().content
        else:
            thought, said = client.messages.create(**fields).content
    assert thought.signature and thought.thinking.split() == ([] if display == "omitted" else ["remember"] * 3)
    prompt = messages_prompt(host, [*QUESTION, assistant(thought.to_dict(), said.to_dict()), *QUESTION])
    assert re.search(r"\(\s*remember remember remember\s*\)", prompt)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"thread": {"type": "continue", "previous_message_id": "m"}}, "`thread`"),
        ({"compaction": {"type": "summarize"}}, "`compaction`"),
        ({"tools": [{"type": "custom"}]}, "`tools.0.name` is required"),
        ({"messages": [user({"type": "text"})]}, "`messages.0.content.0.text` is required"),
        ({"messages": [user({"text": "Hi"})]}, "`messages.0.content.0.type` is required"),
        ({"messages": [{"role": "system", "content": []}]}, "`messages` must have some content"),
        ({"messages": [user({"type": "tool_addition", "tool": {"type": "tool_definition"}})]}, "`definition` is req"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_refusals_of_messages_name_their_cause(host, fields, named):
    assert named in refusal(host, "/v1/messages", **{"messages": QUESTION} | fields)
