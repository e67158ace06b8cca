"""The body of `/v1/chat/completions`, and the request that it makes. Other dialects translate theirs into it."""

from dataclasses import replace

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import Count
from tokenloom_router.dialects.openai.body import GenerationBody
from tokenloom_router.dialects.openai.reply_grammar import reply_grammar
from tokenloom_router.dialects.openai.thinking_budget import BudgetBody
from tokenloom_router.dialects.openai.tool_choice import ToolChoice
from tokenloom_router.dialects.openai.tools import FunctionTool
from tokenloom_router.prompts.capabilities import require
from tokenloom_router.prompts.request_limits import check_echo, shrinking
from tokenloom_router.reply_format import Layout, TextPlace, ToolFormat
from tokenloom_router.request import Request
from tokenloom_router.serving.served_model import ServedModel

NAMES = {"prompt": "messages", "logprobs.prompt_from": "prompt_logprobs"}


class ChatBody(GenerationBody, ToolChoice, BudgetBody):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True

    @property
    def reply_role(self) -> str:
        return "assistant" if self.has_generation_prompt else self.messages[-1].role

    def echoed_text(self) -> str:
        """Returns the text that `echo` puts before the reply: the last message, if that has the reply's role."""
        last = self.messages[-1]
        if not self.echo or last.role != self.reply_role:
            return ""
        text = last.text("messages", marks_media=True)
        check_echo(len(text), self.n)
        return text


def chat_request(body: ChatBody, model: ServedModel, id_: str | None = None) -> Request:
    """Renders the template, so run it off the event loop."""
    require(model.require_info(), "generate")  # before a missing template is blamed
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("needs `logprobs` to be true", "top_logprobs")
    prompt = body.render(model)
    layout = Layout(
        reasoning=body.reasoning_after(prompt, model),
        hides_reasoning=not body.include_reasoning,
        custom_tools=body.custom_tool_names,
    )
    tools = body.callable_tools()
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    base = body.base_request(model, id_, max_tokens)
    request = replace(
        base,
        prompt=prompt,
        media=body.media(),
        reply_layout=layout,
        thinking_budget=body.wanted_budget(model, layout),
        names={**base.names, **NAMES},
        add_special_tokens=body.add_special_tokens,
        default_max_new_tokens=model.generation_config.get("max_new_tokens"),
        logprobs=body.wanted_logprobs(body.top_logprobs if body.logprobs else None),
    )
    request = shrinking(request)
    if body.tools or (request.grammar and layout.reasoning != "none"):
        return _with_reply_grammar(request, layout, tools, body, model)
    return request


def _with_reply_grammar(
    request: Request, layout: Layout, tools: list[FunctionTool], body: ChatBody, model: ServedModel
) -> Request:
    """Replaces the grammar that the client gave for the answer, if any, by one for reasoning, answer and tool calls."""
    tool_format = body.tool_format(model) if body.tools else None
    answer = request.grammar
    answer_field = request.names["grammar"]
    blamed_field = answer_field  # if the shard refuses the grammar
    if tools:
        if not tool_format:
            raise InvalidRequest(
                "cannot be used: this model's chat template has a call format that is not known here. "
                "Start the server with `--tool-call-parser generic` to have tools described in the prompt",
                "tools",
            )
        layout = replace(layout, tool_format=tool_format, text=_text_place(request, body, tool_format))
        blamed_field = f"tools or {answer_field}" if answer and layout.text != "none" else "tools"
    elif not tool_format and not answer:
        return request
    grammar = reply_grammar(
        replace(layout, tool_format=tool_format),  # with no tool to call, it rules tool calls out
        tools,
        is_parallel=body.allows_parallel_calls,
        answer=answer,
        field=answer_field,
    )
    return replace(request, grammar=grammar, reply_layout=layout, names={**request.names, "grammar": blamed_field})


def _text_place(request: Request, body: ChatBody, tool_format: ToolFormat) -> TextPlace:
    """Says where a reply that may call tools may have text."""
    if body.must_call:
        return "none"
    if not request.grammar:
        return "before_calls" if tool_format.marker else "or_calls"
    if request.grammar.HasField("structural_tag") or not tool_format.marker:
        problem = "could not be told from a call: send a `tool_choice` other than auto"
        raise InvalidRequest(problem, request.names["grammar"])
    return "or_calls"
