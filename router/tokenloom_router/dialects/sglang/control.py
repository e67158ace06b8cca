"""SGLang's routes that describe or change the server."""

import os
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NotRequired

from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import Folder, Name
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import Json
from tokenloom_router.prompts.capabilities import capabilities
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_text.files import read_json
from tokenloom_text.gguf.names import has_gguf_suffix
from tokenloom_text.storage import from_storage, probe_checkpoint


class AbortBody(Body):
    rid: Name = ""
    abort_all: bool = False


class UpdateBody(Body):
    model_path: Folder
    load_format: Literal["auto", "safetensors"] = "auto"
    weight_version: Name | None = None
    abort_all_requests: bool = False


class VersionBody(Body):
    new_version: Name
    abort_all_requests: bool = True


class Outcome(TypedDict):
    success: bool
    message: str
    num_paused_requests: NotRequired[int]
    new_version: NotRequired[str]


async def model_info(exchange: Exchange) -> ASGIApp:
    """The model."""
    model = exchange.model
    config = await from_storage(model.folder, lambda: read_json(model.folder / "config.json", required=False))
    info = model.require_info()
    return Json(
        {
            **_identity(model),
            "is_generation": "generate" in capabilities(info),
            "preferred_sampling_params": None,
            "has_image_understanding": "image" in info.modalities,
            "has_audio_understanding": "audio" in info.modalities,
            "model_type": config.get("model_type"),
            "architectures": config.get("architectures"),
        }
    )


async def server_info(exchange: Exchange) -> ASGIApp:
    """The server's settings and load."""
    model = exchange.model
    shard = model.require_info()
    limits = shard.limits
    model_load = await model.load()
    roles = {replica.role for replica, _ in model_load.answers}
    states = [
        {
            "num_running_reqs": load.running_sequences,
            "num_used_tokens": load.used_pages * limits.page_size,
            "num_waiting_reqs": load.waiting_sequences,
        }
        for _, load in model_load.answers
    ]
    if states:  # SGLang has no place for those that wait in the router
        states[0]["num_waiting_reqs"] += model_load.num_waiting_sequences
    return Json(
        {
            **_identity(model),
            "dtype": shard.dtype,
            "device": shard.device,
            "tp_size": shard.num_shards,
            "dp_size": len(model_load.replicas),
            "disaggregation_mode": shard.role if roles in ({"prefill"}, {"decode"}) else "null",
            "page_size": limits.page_size,
            "context_length": limits.max_total_tokens,
            "chunked_prefill_size": limits.max_batch_prefill_tokens,
            "max_running_requests": limits.max_batch_size,
            "max_total_num_tokens": limits.num_pages * limits.page_size,
            "max_req_input_len": model.max_input_tokens(),
            "version": version("tokenloom"),
            "internal_states": states,
        }
    )


def _identity(model: ServedModel) -> dict[str, str]:
    return {
        "model_path": model.weights_folder or model.id,
        "tokenizer_path": model.id,
        "served_model_name": model.names[0],
        "weight_version": model.weight_version(),
    }


async def flush_cache(exchange: Exchange) -> ASGIApp:
    """Forget every cached prefix."""
    await exchange.model.admin.flush_cache()
    return PlainTextResponse("Cache flushed.\n")


async def abort_request(exchange: Exchange) -> ASGIApp:
    """End the requests whose id starts with `rid`, or all."""
    body = await exchange.parse(AbortBody)
    if body.rid or body.abort_all:
        exchange.model.abort(lambda choice: body.abort_all or choice.id.startswith(body.rid))
    return Response()


async def update_weights(exchange: Exchange) -> ASGIApp:
    """Let running requests finish, then load new weights of the same architecture. New requests wait."""
    body = await exchange.parse(UpdateBody)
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
    if body.abort_all_requests:
        exchange.model.abort()
    exchange.model.admin.relabel_weights(body.new_version)
    return Json(
        Outcome(success=True, message=f"Weight version updated to {body.new_version}", new_version=body.new_version)
    )
