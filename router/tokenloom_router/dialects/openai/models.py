"""The routes that describe what is served: `/v1/models`, `/tokenizer_info` and `/version`."""

from importlib.metadata import version
from typing import Any, Literal

from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import Json
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_text.files import read_json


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


async def list_models(exchange: Exchange) -> ASGIApp:
    """The names that the model is served under, and its adapters."""
    return Json(ModelList(object="list", data=_cards(exchange.model)))


async def one_model(exchange: Exchange) -> ASGIApp:
    """The model or adapter that a request with this name as its `model` would get."""
    model = exchange.model
    given = exchange.http.path_params["model"]
    if not given:  # only a slash after /v1/models
        return await list_models(exchange)
    name = model.adapter_for(given) or model.check_name(given)
    return Json(next(card for card in _cards(model) if card["id"] == name))


def _cards(model: ServedModel) -> list[ModelCard]:
    permission = {
        "id": "modelperm-0",
        "object": "model_permission",
        "created": model.created,
        "organization": "*",
        "allow_sampling": True,
        "allow_logprobs": True,
        "allow_view": True,
        "allow_create_engine": False,
        "allow_search_indices": False,
        "allow_fine_tuning": False,
        "is_blocking": False,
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
    return Json(
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **read_json(model.folder / "tokenizer_config.json", required=False),
            **model.tokenizer.named_tokens,
            "chat_template": model.chat_template.source if model.chat_template else None,
        }
    )


async def server_version(exchange: Exchange) -> ASGIApp:
    """tokenloom's version."""
    return Json({"version": version("tokenloom")})
