"""Every route, as one ASGI application."""

import asyncio
import functools
from collections.abc import Sequence

import pydantic_core
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.tracing import REQUEST_ID
from tokenloom_router.dialects import (
    adapters,
    anthropic,
    model_admin,
    ollama,
    openai,
    pooling,
    responses,
    sagemaker,
    sglang,
    shared_paths,
    tgi,
)
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.common.openapi.document import describe
from tokenloom_router.dialects.common.summaries import summary_of
from tokenloom_router.http import pages
from tokenloom_router.http.endpoint import Endpoint
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.http.replies import Json
from tokenloom_router.http.root_path import RootPath
from tokenloom_router.metrics.middleware import MonitoringMiddleware
from tokenloom_router.metrics.monitor import Monitor
from tokenloom_router.serving.server import Server
from tokenloom_router.settings import RouterSettings


def api_endpoints(settings: RouterSettings) -> list[Endpoint]:
    """Returns the routes of all the dialects."""
    return [
        *shared_paths.ENDPOINTS,
        *tgi.ENDPOINTS,
        *openai.ENDPOINTS,
        *responses.ENDPOINTS,
        *anthropic.ENDPOINTS,
        *ollama.ENDPOINTS,
        *pooling.ENDPOINTS,
        *sglang.ENDPOINTS,
        *adapters.ENDPOINTS,
        *model_admin.ENDPOINTS,
        *sagemaker.endpoints(settings),
    ]


def make_app(server: Server, monitor: Monitor) -> Starlette:
    settings = server.settings
    endpoints = [*api_endpoints(settings), _metrics_endpoint(monitor)]
    endpoints += _reference_endpoints(tuple(endpoints), settings)
    endpoints += ollama.REFUSED_ENDPOINTS  # the document lists only what works
    routes = [Route(one.path, one, methods=one.methods.split()) for one in endpoints]
    app = Starlette(routes=routes)
    app.state.server = server
    monitor.request_log.add_routes(endpoint.path for endpoint in endpoints)
    app.add_exception_handler(HTTPException, _no_such_route)

    # Each middleware wraps those that were added before it.
    if settings.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware,
            settings.cors_allow_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID, "retry-after"],
        )
    app.add_middleware(MonitoringMiddleware, monitor)
    if settings.root_path:
        app.add_middleware(RootPath, settings.root_path, routes)  # last, so that all the others see the plain path
    return app


def _metrics_endpoint(monitor: Monitor) -> Endpoint:
    async def metrics(exchange: Exchange) -> ASGIApp:
        """Prometheus metrics."""
        return Response(await monitor.scrape(), media_type="text/plain; version=0.0.4")

    return Endpoint("GET", "/metrics", metrics, tgi.ERRORS, reply=str, access="anyone")


def _reference_endpoints(described: Sequence[Endpoint], settings: RouterSettings) -> list[Endpoint]:
    """Returns the routes of the OpenAPI document and of the two pages. The document does not list them."""

    @functools.cache
    def fixed_part() -> JsonObject:
        return describe(described, settings)

    async def document(exchange: Exchange) -> ASGIApp:
        models = [summary_of(listed) for listed in exchange.server.models]
        text = await asyncio.to_thread(lambda: pydantic_core.to_json(fixed_part() | {"x-models": models}))
        return Response(text, media_type="application/json")

    return [
        Endpoint("GET", "/openapi.json", document, tgi.ERRORS),
        Endpoint("GET", "/api-doc/openapi.json", document, tgi.ERRORS),
        Endpoint("GET", "/docs", pages.docs, tgi.ERRORS, access="anyone"),
        Endpoint("GET", "/playground", pages.playground, tgi.ERRORS, access="anyone"),
    ]


def _no_such_route(http: HttpRequest, error: Exception) -> Json:
    """Answers a 404 or a 405 in the dialect that the path suggests."""
    assert isinstance(error, HTTPException)
    path = http.url.path
    if path.startswith("/v1/messages"):
        errors = anthropic.ERRORS
    elif path.startswith(("/v1/", "/adapters/", "/models/")):
        errors = openai.ERRORS
    elif path.startswith("/api/"):
        errors = ollama.ERRORS
    else:
        errors = tgi.ERRORS
    problem = TokenloomError(f"This server has no route {http.method} {path[:200]}")
    return Json(errors.render(problem, error.status_code), error.status_code, error.headers)
