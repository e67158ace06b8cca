"""How a handler starts the requests that it has made of a body."""

from collections.abc import Sequence
from dataclasses import replace

from tokenloom_router.dialects.common.replica_hints import with_replica_hints
from tokenloom_router.http.exchange import Exchange
from tokenloom_router.request import Request
from tokenloom_router.serving.submission import Submission


async def submit(exchange: Exchange, requests: Sequence[Request]) -> Submission:
    """Adds what works in every dialect, validates the requests and queues them. They end with the exchange."""
    if exchange.adapter:
        requests = [replace(request, adapter=exchange.adapter) for request in requests]
    data = exchange.json_if_loaded
    requests = await exchange.at_body_size(with_replica_hints, requests, data, exchange.session, exchange.model)
    return await exchange.start(requests)
