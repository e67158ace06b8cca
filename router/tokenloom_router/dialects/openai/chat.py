"""`/v1/chat/completions`"""

from starlette.types import ASGIApp

from tokenloom_router.dialects.common.submitting import submit
from tokenloom_router.dialects.openai.chat_body import ChatBody, chat_request
from tokenloom_router.dialects.openai.chat_reply import ChatRenderer
from tokenloom_router.dialects.openai.reply import reply
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.workers import off_loop


async def chat(exchange: Exchange) -> ASGIApp:
    """Continue a conversation."""
    exchange.reserve()
    body = await exchange.parse(ChatBody)
    model = exchange.model
    request = await off_loop(chat_request, body, model, body.reply_id(exchange, "chatcmpl-"))
    echo = await off_loop(body.echoed_text) if body.echo else ""
    submission = await submit(exchange, [request])
    renderer = ChatRenderer(body, model.tokenizer, submission.choices, echo)
    return await reply(model, body, submission, renderer)
