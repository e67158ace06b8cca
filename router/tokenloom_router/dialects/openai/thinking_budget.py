"""The ways in which a chat body can limit the model's reasoning. A shard enforces the limit."""

from typing import Annotated, Any

from pydantic import Field

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.reply_format import Layout
from tokenloom_router.serving.served_model import ServedModel

NO_LIMIT = -1
Budget = Annotated[int, Field(ge=NO_LIMIT, lt=2**31)]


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
        if max_tokens == NO_LIMIT or layout.reasoning == "none":
            return None
        starts, ends = _markers(layout)
        return pb.ThinkingBudget(max_tokens=max_tokens, starts=starts, ends=ends)


def _markers(layout: Layout) -> tuple[list[str], list[str]]:
    """Returns the texts that open the reply's reasoning, and those that end it. The first end is the one to force."""
    span = layout.reasoning_markers
    starts = [span.start.lstrip(), layout.framing.header + span.start] if layout.framing.header else [span.start]
    return [] if layout.reasoning == "begun" else starts, [span.end]
