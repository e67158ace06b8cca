"""The probes, and `/info`."""

from importlib.metadata import version

from starlette.responses import Response
from starlette.types import ASGIApp

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.tgi.errors import TgiError
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import Json
from tokenloom_router.prompts.capabilities import task_name
from tokenloom_router.serving.descriptions import ReplicaStatus, load_fields

PIPELINE_TAGS = {
    pb.TASK_GENERATE: "text-generation",
    pb.TASK_EMBED: "feature-extraction",
    pb.TASK_CLASSIFY: "text-classification",
    pb.TASK_TOKEN_CLASSIFY: "token-classification",
}
_REPORTED_SETTINGS = {"max_concurrent_requests", "max_best_of", "max_stop_sequences", "max_client_batch_size"}


async def health(exchange: Exchange) -> ASGIApp:
    """200 if the model is ready. 503 while it is starting or stuck, or the server is stopping."""
    if exchange.server.is_ready:
        return Response()
    return Json(TgiError(error="unhealthy", error_type="healthcheck"), 503)


async def alive(exchange: Exchange) -> ASGIApp:
    """200 for as long as the router runs."""
    return Response()


async def info(exchange: Exchange) -> ASGIApp:
    """The model, its limits and its load."""
    model = exchange.model
    shard = model.require_info()
    model_load = await model.load()
    longest = model.max_input_tokens()
    if pb.TASK_GENERATE in shard.tasks:  # a prompt must leave room for a token
        longest = min(longest, shard.limits.max_total_tokens - 1)
    labels = {"labels": list(shard.labels)} if shard.labels else {}
    formats = model.found_format.summary() if model.found_format and model.chat_template else {}
    return Json(
        {
            "model_id": model.id,
            "model_sha": model.revision,
            "model_pipeline_tag": PIPELINE_TAGS[shard.tasks[0]],
            "modalities": sorted(shard.modalities),
            "tasks": list(map(task_name, shard.tasks)),
            **labels,
            **formats,
            **exchange.settings.model_dump(include=_REPORTED_SETTINGS),
            "max_input_tokens": longest,
            "max_input_length": longest,
            "max_total_tokens": shard.limits.max_total_tokens,
            "validation_workers": 1,
            "router": "text-generation-router" if model.options.compat == "tgi" else "tokenloom",
            "version": version("tokenloom"),
            "sha": None,
            "docker_label": None,
            "model_dtype": shard.dtype,
            "model_device_type": shard.device,
            "kernels": shard.kernels,
            "batch_invariant": shard.batch_invariant,
            "fingerprint": shard.fingerprint,
            "load": {"open_sequences": model_load.num_open_sequences, **model_load.total()},
            "replicas": [_describe(replica, load) for replica, load in model_load.replicas],
        }
    )


def _describe(replica: ReplicaStatus, load: pb.Load | None) -> dict[str, object]:
    about: dict[str, object] = {"address": replica.address, "role": replica.role, "serving": load is not None}
    if load is not None:
        about |= {"fingerprint": replica.fingerprint, "load": load_fields(load)}
    return about
