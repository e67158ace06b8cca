"""How a handler starts the requests that it has made of a body."""

from collections.abc import Sequence
from dataclasses import replace

from tokenloom_router.dialects.common.choosing import has_several, with_adapter
from tokenloom_router.dialects.common.replica_hints import with_replica_hints
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.request import Request
from tokenloom_router.serving.submission import Submission


async def submit(exchange: Exchange, requests: Sequence[Request]) -> Submission:
    """Adds what works in every dialect, validates the requests and queues them. They end with the exchange."""
    if exchange.adapter:
        requests = [replace(request, adapter=exchange.adapter) for request in requests]
    elif adapter := _adapter_named_as_model(exchange):
        requests = [with_adapter(request, adapter) for request in requests]
    data = exchange.json_if_loaded
    session = exchange.session and f"{exchange.sender.tenant} {exchange.session}"  # two keys may choose one id
    requests = await exchange.at_body_size(with_replica_hints, requests, data, session, exchange.model)
    return await exchange.start(requests)


def _adapter_named_as_model(exchange: Exchange) -> str:
    """Among several models `model` counts in every dialect, so the base model must not answer for its adapter."""
    name = exchange.json_if_loaded.get("model")
    return exchange.model.adapter_for(name) if isinstance(name, str) and has_several(exchange) else ""
