"""SGLang's native routes. `/generate` and `/v1/score` are listed in `shared_paths.py`, and `/encode` in `pooling/`."""

from typing import Any

from tokenloom_router.dialects.sglang import control, health, info, sessions
from tokenloom_router.dialects.sglang.errors import ERRORS
from tokenloom_router.http.endpoint import Endpoint, Handler

__all__ = ["ENDPOINTS", "ERRORS"]


def _update(path: str, handler: Handler, body: type) -> Endpoint:
    outcome = control.Outcome
    return Endpoint("POST", path, handler, ERRORS, body=body, reply=outcome, other_errors=[outcome], access="admin")


ENDPOINTS = [
    Endpoint("POST", "/open_session", sessions.open_session, ERRORS, body=sessions.OpenSession, reply=str | None),
    Endpoint("POST", "/close_session", sessions.close_session, ERRORS, body=sessions.CloseSession, is_limited=False),
    Endpoint("POST", "/abort_request", control.abort_request, ERRORS, body=control.AbortBody, is_limited=False),
    Endpoint("GET", "/health_generate", health.health_generate, ERRORS, access="anyone"),
    Endpoint("GET", "/model_info", info.model_info, ERRORS, reply=dict[str, Any]),
    Endpoint("GET", "/get_model_info", info.model_info, ERRORS, reply=dict[str, Any]),
    Endpoint("GET", "/server_info", info.server_info, ERRORS, reply=dict[str, Any]),
    Endpoint("GET", "/get_server_info", info.server_info, ERRORS, reply=dict[str, Any]),
    Endpoint("GET POST", "/flush_cache", control.flush_cache, ERRORS, reply=str),
    _update("/update_weights_from_disk", control.update_weights, control.UpdateBody),
    _update("/update_weight_version", control.update_weight_version, control.VersionBody),
]
