"""OpenAI's Responses API, translated into chat."""

from tokenloom_router.dialects.responses import handlers, stored
from tokenloom_router.dialects.responses.body import ResponsesBody
from tokenloom_router.dialects.responses.errors import ERRORS
from tokenloom_router.dialects.responses.reply import ResponseEvent, ResponseReply
from tokenloom_router.http.endpoint import Endpoint

_ALL = "/v1/responses"
_ONE = "/v1/responses/{response_id}"

ENDPOINTS = [
    Endpoint("POST", _ALL, handlers.responses, ERRORS, body=ResponsesBody, reply=ResponseReply, event=ResponseEvent),
    Endpoint("POST", f"{_ALL}/input_tokens", handlers.count_input_tokens, ERRORS, ResponsesBody, handlers.InputTokens),
    Endpoint("GET", _ONE, stored.fetch_response, ERRORS, reply=ResponseReply),
    Endpoint("DELETE", _ONE, stored.delete_response, ERRORS, reply=stored.Deletion),
    Endpoint("GET", f"{_ONE}/input_items", stored.list_input_items, ERRORS, reply=stored.ItemPage),
]
