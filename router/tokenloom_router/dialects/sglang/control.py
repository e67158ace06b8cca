"""SGLang's routes that change a model, or end its requests."""

import os
from functools import partial
from pathlib import Path
from typing import Literal, NotRequired

from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import Forbidden, InvalidRequest, Unavailable
from tokenloom_router.dialects.common.choosing import OneModelBody, has_several, models_meant, name_given
from tokenloom_router.dialects.common.fields import Folder, Name
from tokenloom_router.http.access import may_affect_others
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import Json
from tokenloom_router.serving.listed_model import ListedModel
from tokenloom_text.gguf.names import has_gguf_suffix
from tokenloom_text.storage import from_storage, probe_checkpoint


class AbortBody(OneModelBody):
    rid: Name = ""
    abort_all: bool = False


class UpdateBody(OneModelBody):
    model_path: Folder
    load_format: Literal["auto", "safetensors"] = "auto"
    weight_version: Name | None = None
    abort_all_requests: bool = False


class VersionBody(OneModelBody):
    new_version: Name
    abort_all_requests: bool = True


class Outcome(TypedDict):
    success: bool
    message: str
    num_paused_requests: NotRequired[int]
    new_version: NotRequired[str]


async def flush_cache(exchange: Exchange) -> ASGIApp:
    """Forget every cached prefix of the loaded models, or of the one that `?model=` names, which is loaded for that."""
    if not may_affect_others(exchange.sender):
        raise Forbidden("Only the admin key may flush the cache, which has other keys' entries too")
    if has_several(exchange) and not name_given(exchange):
        for listed in list(exchange.server.models):
            await _flush_if_loaded(listed)
    else:
        await exchange.choose_model("any")  # only its shards can clear its cache on disk
        await exchange.model.admin.flush_cache()
    return PlainTextResponse("Cache flushed.\n")


async def _flush_if_loaded(listed: ListedModel) -> None:
    if not listed.served or listed.state != "loaded":
        return
    try:
        await listed.served.admin.flush_cache()
    except Unavailable:
        if listed.state == "loaded":  # and not unloaded meanwhile
            raise


async def abort_request(exchange: Exchange) -> ASGIApp:
    """End the requests whose id starts with `rid`, or all: of every model or of `model`, and of your own key only."""
    body = await exchange.parse(AbortBody)
    tenant = None if may_affect_others(exchange.sender) else exchange.sender.tenant
    for listed in models_meant(exchange):
        if listed.served and (body.rid or body.abort_all):
            listed.served.abort(lambda choice: body.abort_all or choice.id.startswith(body.rid), tenant)
    return Response()


async def update_weights(exchange: Exchange) -> ASGIApp:
    """Let running requests finish, then load new weights of the same architecture. New requests wait."""
    body = await exchange.parse(UpdateBody)
    await exchange.choose_model("any")
    model = exchange.model
    exchange.survives_disconnect = True  # or the shard could change without our knowing
    try:
        folder = Path(body.model_path).absolute()  # noqa: ASYNC240
        await probe_checkpoint(folder)  # before any request is held or aborted
        needed = folder if has_gguf_suffix(folder) else folder / "config.json"
        if not await from_storage(folder, partial(os.path.isfile, needed)):
            raise InvalidRequest("must be a folder on the server that has a config.json, or a GGUF file", "model_path")
        num_held = await model.admin.update_weights(str(folder), body.weight_version, body.abort_all_requests)
    except InvalidRequest as error:
        return Json(Outcome(success=False, message=str(error), num_paused_requests=0), 400)
    return Json(Outcome(success=True, message="The weights are updated.", num_paused_requests=num_held))


async def update_weight_version(exchange: Exchange) -> ASGIApp:
    """Change the label of the weights."""
    body = await exchange.parse(VersionBody)
    await exchange.choose_model("any", loads=False)
    if body.abort_all_requests:
        exchange.model.abort()
    exchange.model.admin.relabel_weights(body.new_version)
    return Json(
        Outcome(success=True, message=f"Weight version updated to {body.new_version}", new_version=body.new_version)
    )
