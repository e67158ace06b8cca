"""The body of `/v1/chat/completions`, and the request that it makes. Other dialects translate theirs into it."""

from dataclasses import replace

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import Count
from tokenloom_router.dialects.openai.body import GenerationBody
from tokenloom_router.dialects.openai.reply_grammar import reply_grammar
from tokenloom_router.dialects.openai.thinking_budget import BudgetBody
from tokenloom_router.dialects.openai.tool_choice import ToolChoice
from tokenloom_router.prompts.capabilities import require
from tokenloom_router.prompts.request_limits import check_echo, shrinking
from tokenloom_router.reply_format import Layout, state_after
from tokenloom_router.request import Request
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.workers import giving_way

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
    layout = _layout(body, prompt, model)
    budget = body.wanted_budget(model, layout)
    layout = replace(layout, has_budget=budget is not None)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    base = body.base_request(model, id_, max_tokens)
    request = replace(
        base,
        prompt=prompt,
        media=body.media(),
        reply_layout=layout,
        thinking_budget=budget,
        names={**base.names, **NAMES},
        add_special_tokens=body.add_special_tokens,
        default_max_new_tokens=model.generation_config.get("max_new_tokens"),
        logprobs=body.wanted_logprobs(body.top_logprobs if body.logprobs else None),
    )
    return _with_reply_grammar(shrinking(request), layout)


def _layout(body: ChatBody, prompt: str, model: ServedModel) -> Layout:
    """Says what the reply may hold. Where its text may stand is settled later, since that depends on the grammar."""
    model_format = model.reply_format()
    tools = body.callable_tools()
    if tools and not model_format.tool_format:
        raise InvalidRequest(
            "cannot be used: this model's chat template has a call format that is not known here. "
            "Start the server with `--tool-call-parser generic` to have tools described in the prompt",
            "tools",
        )
    reasoning, framing = state_after(prompt, model_format.framing, body.continued_text(), body.has_generation_prompt)
    return Layout(
        reasoning=reasoning,
        hides_reasoning=not body.include_reasoning,
        framing=framing,
        tool_format=model_format.tool_format if body.tools else None,  # with no tool to call, it rules calls out
        schemas={tool.name: tool.enforced_schema() for tool in giving_way(tools)},
        strict_tools=frozenset(tool.name for tool in tools if tool.strict),
        custom_tools=body.custom_tool_names,
        text="none" if body.must_call else "before_calls",
        is_parallel=body.allows_parallel_calls,
    )


def _with_reply_grammar(request: Request, layout: Layout) -> Request:
    """Replaces the grammar that the client gave for the answer, if any, by one for reasoning, answer and tool calls."""
    answer = request.grammar
    could_reason_again = layout.has_budget and layout.framing.header  # and so escape the budget
    if not (layout.tool_format or could_reason_again or (answer and not layout.is_plain)):
        return request
    answer_field = request.names["grammar"]
    blamed_field = "tools" if layout.schemas else answer_field  # if the shard refuses the grammar
    if answer and layout.text != "none":
        layout = replace(layout, text="or_calls")
        if layout.tool_format and layout.schemas:
            blamed_field = f"tools or {answer_field}"
            if answer.HasField("structural_tag") or layout.tool_format.bare_openings:
                problem = "could not be told from a call: send a `tool_choice` other than auto"
                raise InvalidRequest(problem, answer_field)
    grammar = reply_grammar(layout, answer, answer_field)
    return replace(request, grammar=grammar, reply_layout=layout, names={**request.names, "grammar": blamed_field})
