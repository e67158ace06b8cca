"""OpenAI's routes, with vLLM's extensions."""

from importlib.metadata import version
from typing import Any, Literal

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import TokenloomError
from tokenloom_router.dialects.openai import chat, completions
from tokenloom_router.http.endpoint import Endpoint, Exchange
from tokenloom_router.http.replies import ErrorFormat, Json
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_text.files import read_json

_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
    504: "GatewayTimeoutError",
}


class Problem(TypedDict):
    message: str
    type: str
    param: str | None
    code: int


class OpenAiError(TypedDict):
    error: Problem


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None
    permission: list[dict[str, Any]]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


async def models(exchange: Exchange) -> ASGIApp:
    """The names that the model is served under, and its adapters."""
    return Json(ModelList(object="list", data=_cards(exchange.model)))


async def one_model(exchange: Exchange) -> ASGIApp:
    """The model or adapter that a request with this name as its `model` would get."""
    model, given = exchange.model, exchange.http.path_params["model"]
    if not given:  # only a slash after /v1/models
        return await models(exchange)
    name = model.adapter_for(given) or model.check_name(given)
    return Json(next(card for card in _cards(model) if card["id"] == name))


def _cards(model: ServedModel) -> list[ModelCard]:
    permission = {
        **{"id": "modelperm-0", "object": "model_permission", "created": model.created, "organization": "*"},
        **dict.fromkeys(["allow_sampling", "allow_logprobs", "allow_view"], True),
        **dict.fromkeys(["allow_create_engine", "allow_search_indices", "allow_fine_tuning", "is_blocking"], False),
        "group": None,
    }
    card = ModelCard(
        id="",
        object="model",
        created=model.created,
        owned_by="tokenloom",
        root=model.id,
        parent=None,
        max_model_len=model.require_info().limits.max_total_tokens,
        permission=[permission],
    )
    cards = [card | {"id": name} for name in model.names]
    for name, folder in model.adapters.items():
        cards.append(card | {"id": name, "root": folder, "parent": model.names[0], "max_model_len": None})
    return cards


async def tokenizer_info(exchange: Exchange) -> ASGIApp:
    """The tokenizer's configuration, with the chat template in use."""
    model = exchange.model
    config = read_json(model.folder / "tokenizer_config.json", required=False) | model.tokenizer.named_tokens
    template = model.chat_template.source if model.chat_template else None
    return Json({"tokenizer_class": "PreTrainedTokenizerFast"} | config | {"chat_template": template})


async def server_version(exchange: Exchange) -> ASGIApp:
    """tokenloom's version."""
    return Json({"version": version("tokenloom")})


def _error_body(error: TokenloomError, status: int) -> OpenAiError:
    kind, field = _ERROR_TYPES.get(status, "BadRequestError"), getattr(error, "field", None)
    return OpenAiError(error=Problem(message=str(error), type=kind, param=field, code=status))


ERRORS = ErrorFormat(_error_body, {}, OpenAiError)

ENDPOINTS = [
    Endpoint(
        "POST", "/v1/chat/completions", chat.chat, ERRORS, chat.ChatBody, chat.ChatCompletion, event=chat.ChatChunk
    ),
    Endpoint(
        "POST",
        "/v1/completions",
        completions.completions,
        ERRORS,
        completions.CompletionBody,
        completions.Completion,
        event=completions.Completion,
    ),
    Endpoint("GET", "/v1/models", models, ERRORS, reply=ModelList),
    Endpoint("GET", "/v1/models/{model:path}", one_model, ERRORS, reply=ModelCard),
    Endpoint("GET", "/tokenizer_info", tokenizer_info, ERRORS, reply=dict[str, Any]),
    Endpoint("GET", "/version", server_version, ERRORS, reply=dict[str, str]),
]
