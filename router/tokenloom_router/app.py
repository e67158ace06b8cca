"""Every route, as one ASGI application."""

import asyncio
import functools

import pydantic_core
from prometheus_client import generate_latest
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
    openai,
    pooling,
    responses,
    sagemaker,
    sglang,
    shared_paths,
    tgi,
)
from tokenloom_router.http import pages
from tokenloom_router.http.endpoint import Endpoint, Exchange
from tokenloom_router.http.openapi.document import describe
from tokenloom_router.http.replies import Json
from tokenloom_router.http.root_path import RootPath
from tokenloom_router.metrics.requests import Observed
from tokenloom_router.metrics.scrape import Readings
from tokenloom_router.serving.served_model import Model
from tokenloom_router.settings import RouterSettings


def api_endpoints(settings: RouterSettings) -> list[Endpoint]:
    """The routes of all the dialects."""
    return [
        *shared_paths.ENDPOINTS,
        *tgi.ENDPOINTS,
        *openai.ENDPOINTS,
        *responses.ENDPOINTS,
        *anthropic.ENDPOINTS,
        *pooling.ENDPOINTS,
        *sglang.ENDPOINTS,
        *adapters.ENDPOINTS,
        *sagemaker.endpoints(settings),
    ]


def make_app(model: Model) -> Starlette:
    readings = Readings(model.names[0], model.fleet, model.queue)
    model.observer.registry.register(readings)

    async def metrics(exchange: Exchange) -> ASGIApp:
        """Prometheus metrics."""
        await readings.refresh()
        return Response(generate_latest(model.observer.registry), media_type="text/plain; version=0.0.4")

    endpoints = [
        *api_endpoints(model.settings),
        Endpoint("GET", "/metrics", metrics, tgi.ERRORS, reply=str, access="anyone"),
    ]

    @functools.cache
    def openapi_json() -> bytes:
        return pydantic_core.to_json(describe(endpoints, model.settings))

    async def document(exchange: Exchange) -> ASGIApp:
        return Response(await asyncio.to_thread(openapi_json), media_type="application/json")

    about = [
        *(Endpoint("GET", path, document, tgi.ERRORS) for path in ("/openapi.json", "/api-doc/openapi.json")),
        Endpoint("GET", "/docs", pages.docs, tgi.ERRORS, access="anyone"),
        Endpoint("GET", "/playground", pages.playground, tgi.ERRORS, access="anyone"),
    ]
    app = Starlette(routes=[Route(e.path, e, methods=e.methods.split()) for e in endpoints + about])
    app.add_exception_handler(HTTPException, _no_such_route)
    if origins := model.settings.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware,
            origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID, "retry-after"],
        )
    app.add_middleware(Observed, model.observer)
    if prefix := model.settings.http_root_path:
        app.add_middleware(RootPath, prefix)  # added last, so that all the others see the plain path
    app.state.model = model
    return app


def _no_such_route(http: HttpRequest, error: Exception) -> Json:
    assert isinstance(error, HTTPException)
    problem = TokenloomError(f"This server has no route {http.method} {http.url.path[:200]}")
    errors = openai.ERRORS if http.url.path.startswith("/v1/") else tgi.ERRORS
    errors = anthropic.ERRORS if http.url.path.startswith("/v1/messages") else errors
    return Json(errors.render(problem, error.status_code), error.status_code, error.headers)
