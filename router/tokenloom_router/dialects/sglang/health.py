"""SGLang's `/health_generate`, the probe that runs a token."""

import asyncio
from dataclasses import replace

from starlette.responses import Response
from starlette.types import ASGIApp

from tokenloom_proto.errors import Overloaded, TokenloomError, Unavailable
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.choosing import models_meant
from tokenloom_router.dialects.common.submitting import submit
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.request import Pooling, Request, Tag
from tokenloom_router.serving.listed_model import ListedModel
from tokenloom_router.serving.served_model import ServedModel

PROBE_TIMEOUT_S = 20
HIGHEST_PRIORITY = 2**63 - 1
HAS_FAILED = "It has failed"  # the cause may name files, and this route needs no key


async def health_generate(exchange: Exchange) -> ASGIApp:
    """200 if a loaded model can run a token within 20 s, or none is loaded. `?model=` asks about one."""
    if not exchange.server.is_ready:
        raise Unavailable("The model is not ready: its shard is starting or stuck, or the server is stopping")
    meant = models_meant(exchange)
    if all(listed.error for listed in meant):  # also while they try again
        raise Unavailable(f"The model does not generate. {HAS_FAILED}")
    essential = [listed for listed in meant if listed.listing.is_essential]
    probed = essential or [listed for listed in meant if listed.state == "loaded"]
    if problem := await _problem_of_all(exchange, probed):
        raise Unavailable(f"The model does not generate. {problem}")
    return Response()


async def _problem_of_all(exchange: Exchange, models: list[ListedModel]) -> str:
    """Returns "" as soon as one runs a token: a model that has failed or is stuck is no reason to restart the rest."""
    probes = [asyncio.create_task(_problem_of(exchange, listed)) for listed in models]
    problem = ""
    try:
        for probe in asyncio.as_completed(probes):
            problem = await probe
            if not problem:
                break
    finally:
        for task in probes:
            task.cancel()
    return problem


async def _problem_of(exchange: Exchange, listed: ListedModel) -> str:
    """Returns why a model runs no token, or "". The probe does not hold the model, so it keeps none loaded."""
    probe = exchange.part(b"")
    probe.sender = replace(probe.sender, crosses_priority=True)
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_S):
            await probe.choose_model("any", listed.names[0], loads=False)
            submission = await submit(probe, [_probe_request(probe.model)])
            await submission.finished()
    except Overloaded:
        pass  # busy, not broken
    except TimeoutError:
        return f"No token came within {PROBE_TIMEOUT_S} s"
    except TokenloomError as error:
        if listed.listing.is_essential:
            return str(error)
        was_unloaded = listed.state != "loaded" and not listed.error
        return "" if was_unloaded else HAS_FAILED
    finally:
        probe.close()
    return ""


def _probe_request(model: ServedModel) -> Request:
    task = model.require_info().tasks[0]
    return Request(
        prompt=[0],
        stopping=pb.Stopping(max_new_tokens=1),
        pooling=None if task == pb.TASK_GENERATE else Pooling(asked=pb.Pooling(task=task)),
        priority=HIGHEST_PRIORITY,
        tag=Tag(is_logged=False, is_counted=False),
    )
