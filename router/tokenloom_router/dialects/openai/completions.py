"""`/v1/completions`"""

from dataclasses import replace
from typing import cast

from starlette.types import ASGIApp

from tokenloom_router.dialects.common.fields import Count, Many, TokenId, is_one_prompt
from tokenloom_router.dialects.common.submitting import submit
from tokenloom_router.dialects.openai.body import GenerationBody
from tokenloom_router.dialects.openai.completions_reply import TextRenderer
from tokenloom_router.dialects.openai.reply import reply
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.prompts.request_limits import check_echo, shrinking
from tokenloom_router.request import Request
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.workers import giving_way, off_loop

DEFAULT_NEW_TOKENS = 16


class CompletionBody(GenerationBody):
    prompt: str | Many[TokenId] | Many[str] | Many[Many[TokenId]]
    add_special_tokens: bool = True
    logprobs: Count | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        is_one = is_one_prompt(self.prompt) or not self.prompt  # an empty list is then refused as an empty prompt
        return cast(list[str | list[int]], [self.prompt] if is_one else self.prompt)


async def completions(exchange: Exchange) -> ASGIApp:
    """Continue a text or a list of token ids, or several."""
    exchange.reserve()
    body = await exchange.parse(CompletionBody)
    model = exchange.model
    model.check_count(len(body.prompts), "prompt")
    if body.echo:
        check_echo(sum(len(prompt) for prompt in body.prompts), body.n)
    requests = await off_loop(_requests, body, model, body.reply_id(exchange, "cmpl-"))
    submission = await submit(exchange, requests)
    return await reply(model, body, submission, TextRenderer(body, body.logprobs, model.tokenizer))


def _requests(body: CompletionBody, model: ServedModel, id_: str) -> list[Request]:
    base = body.base_request(model, id_, body.max_tokens)
    common = replace(
        base,
        names={**base.names, "top_logprobs": "logprobs"},
        add_special_tokens=body.add_special_tokens,
        default_max_new_tokens=DEFAULT_NEW_TOKENS,
        logprobs=body.wanted_logprobs(body.logprobs, scores_prompt=body.echo and body.logprobs is not None),
    )
    common = shrinking(common)
    return [replace(common, prompt=prompt) for prompt in giving_way(body.prompts)]
