"""The ways in which a body can limit the model's reasoning. A shard enforces the limit."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.reply_format import Layout
from tokenloom_router.serving.served_model import ServedModel

NO_LIMIT = -1
MOST_TOKENS = 2**31 - 1  # a larger budget is never spent either, and would not fit the shard's field
Budget = Annotated[int, Field(ge=NO_LIMIT)]


class ReasoningBudget(Body):
    max_tokens: Budget | None = None


class BudgetBody(Body):
    """Each server has its own name for a thinking budget. Of those that a body has, the first one here counts."""

    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    max_thinking_tokens: Budget | None = None
    reasoning: ReasoningBudget | None = None

    @classmethod
    def screened(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = super().screened(data)
        if not isinstance(data.get("reasoning"), dict):  # some clients send a switch by that name
            data.pop("reasoning", None)
        params = data.get("custom_params")  # SGLang's place for it, unless the parameters are a logit processor's
        if isinstance(params, dict) and "thinking_budget" in params and not data.get("custom_logit_processor"):
            data["custom_params"] = dict(params)
            data.setdefault("thinking_budget", data["custom_params"].pop("thinking_budget"))
        return data

    def wanted_budget(self, model: ServedModel, layout: Layout) -> pb.ThinkingBudget | None:
        """Returns the budget for the shard, or None if there is no limit or the reply can have no reasoning."""
        budgets = (
            self.thinking_token_budget,
            self.thinking_budget,
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.max_thinking_tokens,
            self.reasoning.max_tokens if self.reasoning else None,
            model.options.default_thinking_budget,
        )
        max_tokens = next((budget for budget in budgets if budget is not None), NO_LIMIT)
        return _shard_budget(max_tokens, layout)


def completion_budget(max_tokens: int, prompt: str | list[int], model: ServedModel) -> pb.ThinkingBudget | None:
    """Returns the budget for continuing a plain prompt, which may have left reasoning open. Run it off the loop."""
    if max_tokens == NO_LIMIT:
        return None
    framing = model.reply_format().framing
    if not framing.reasonings:
        return None
    text = prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt[-model.max_input_tokens() :])
    for span in framing.reasonings:
        if text.rfind(span.start) > text.rfind(span.end):
            return _shard_budget(max_tokens, Layout("begun", framing=replace(framing, reasonings=(span,))))
    return _shard_budget(max_tokens, Layout("possible", framing=framing))


def _shard_budget(max_tokens: int, layout: Layout) -> pb.ThinkingBudget | None:
    if max_tokens == NO_LIMIT or layout.reasoning == "none":
        return None
    span = layout.reasoning_markers
    budget = pb.ThinkingBudget(max_tokens=min(max_tokens, MOST_TOKENS), ends=layout.reasoning_ends)
    if layout.reasoning == "possible":
        budget.starts.append(span.start)
        if layout.framing.header:  # the prompt may have left that to the model
            budget.starts.append(layout.framing.header + span.start)
    return budget
