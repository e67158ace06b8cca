"""OpenAI's Responses API, translated into chat. Nothing is stored."""

from tokenloom_router.dialects.openai.errors import ERRORS
from tokenloom_router.dialects.responses.body import ResponsesBody
from tokenloom_router.dialects.responses.handlers import responses
from tokenloom_router.dialects.responses.reply import ResponseEvent, ResponseReply
from tokenloom_router.http.endpoint import Endpoint

ENDPOINTS = [
    Endpoint("POST", "/v1/responses", responses, ERRORS, body=ResponsesBody, reply=ResponseReply, event=ResponseEvent),
]
