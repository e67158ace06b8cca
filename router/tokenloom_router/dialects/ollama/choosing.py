"""Which model a body asks for, and how long that stays loaded afterwards."""

import math
import time
from typing import Annotated, Literal

from pydantic import BeforeValidator

from tokenloom_proto.durations import parse_duration
from tokenloom_proto.errors import Forbidden, NotFound
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.http.access import is_operator, may_affect_others
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.prompts.capabilities import Capability, require
from tokenloom_router.serving.listed_model import ListedModel
from tokenloom_router.serving.names import PLACEHOLDER_NAMES
from tokenloom_router.serving.registry import Task

LONGEST_KEEP_ALIVE_S = 100 * 365 * 86400  # any that is longer has no end either


def _as_seconds(given: object) -> object:
    if isinstance(given, str):
        return parse_duration(given) if given else None
    if isinstance(given, bool):
        raise ValueError("must be seconds, or a duration such as 5m")
    return given


class ChoosingBody(Body):
    model: str = ""
    keep_alive: Annotated[float | None, BeforeValidator(_as_seconds, json_schema_input_type=float | str)] = None


def find_model(exchange: Exchange, name: str, task: Task = "any") -> ListedModel:
    """Returns the model without loading it. Ollama's clients know a missing one by the words "not found"."""
    models = exchange.server.models
    name = name or exchange.named_model()
    if name not in PLACEHOLDER_NAMES:
        try:
            models.require(name)
        except NotFound as error:
            raise NotFound(f"model not found. {error}") from None
    return models.choose(task, name)


async def choose_model(exchange: Exchange, body: ChoosingBody, task: Task) -> float:
    """Makes the body's model the exchange's, and returns the seconds that it took to load."""
    started_at = time.monotonic()
    listed = find_model(exchange, body.model, task)
    await exchange.choose_model(task, listed.names[0])
    if body.keep_alive is not None and may_affect_others(exchange.sender):
        listed.keep_for(_allowed_keep_alive(exchange, body.keep_alive))
    info = exchange.model.require_info()
    if task != "any":
        require(info, task)
    return time.monotonic() - started_at


async def load_or_unload(
    exchange: Exchange, body: ChoosingBody, task: Capability
) -> tuple[str, Literal["load", "unload"]]:
    """Answers a body that has nothing for the model to do. Returns the name to reply with, and which it asked for.

    The task picks a model only if the body names none: `ollama stop` sends every kind to `/api/generate`.
    """
    wanted: Task = "any" if body.model else task
    listed = find_model(exchange, body.model, wanted)
    name = body.model or listed.names[0]
    if body.keep_alive == 0:
        if not may_affect_others(exchange.sender):
            raise Forbidden("Only the admin key may unload a model, which other keys use too")
        listed.keep_for(0)
        return name, "unload"
    await choose_model(exchange, body, wanted)
    return name, "load"


def _allowed_keep_alive(exchange: Exchange, seconds: float) -> float:
    """--idle-unload is how the operator gets memory back for other programs, so only the operator may outlast it.

    Anyone may have a model go sooner, as anyone may ask for another that takes its place. Pinning prevents both.
    """
    if not 0 <= seconds <= LONGEST_KEEP_ALIVE_S:
        seconds = math.inf
    idle_unload = exchange.settings.idle_unload
    if idle_unload is None or is_operator(exchange.sender, exchange.server.settings):
        return seconds
    return min(seconds, idle_unload)
