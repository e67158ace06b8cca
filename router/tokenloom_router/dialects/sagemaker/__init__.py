"""SageMaker's container contract: `/ping`, and `/invocations` in any dialect. Its adapters are in `adapters.py`."""

from dataclasses import replace
from typing import Any

from tokenloom_router.dialects import openai, tgi
from tokenloom_router.dialects.sagemaker import any_dialect, handlers
from tokenloom_router.dialects.sagemaker.handler_script import customised_handlers
from tokenloom_router.dialects.sagemaker.sessions import NoSession, SessionBody
from tokenloom_router.dialects.sglang.errors import SglangError
from tokenloom_router.dialects.tgi.errors import TgiError
from tokenloom_router.http.endpoint import Endpoint
from tokenloom_router.settings import RouterSettings


def endpoints(settings: RouterSettings) -> list[Endpoint]:
    """Lists the routes. It is a function, since the operator's script may replace two of the handlers."""
    ping, invocations = customised_handlers(settings.sagemaker_handler_script, handlers.ping, handlers.invocations)
    return [
        Endpoint("GET POST", "/ping", ping, tgi.ERRORS, access="anyone"),
        Endpoint(
            "GET",
            "/execution-parameters",
            handlers.execution_parameters,
            openai.ERRORS,
            reply=dict[str, Any],
            access="anyone",
        ),
        Endpoint(
            "POST",
            "/invocations",
            invocations,
            replace(openai.ERRORS, statuses={NoSession: 424}),
            body=any_dialect.AnyBody | SessionBody,
            reply=any_dialect.AnyReply,
            event=any_dialect.AnyEvent,
            other_errors=[TgiError, SglangError],
        ),
    ]
