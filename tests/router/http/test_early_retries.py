"""Which requests are held back because they have come before their Retry-After."""

import asyncio
from unittest.mock import Mock

import pytest
import uvicorn
from starlette.responses import Response
from uvicorn.server import ServerState

from tokenloom_router.http import reply_writer
from tokenloom_router.http.connection import Connection

ALICE = b"Authorization: Bearer alice\r\n"


@pytest.mark.parametrize(
    ("reply_headers", "first_key", "second_key", "is_held"),
    [
        ({"Retry-After": "1"}, ALICE, ALICE, True),
        ({"Retry-After": "1"}, b"", b"", True),
        ({"Retry-After": "1"}, ALICE, b"Authorization: Bearer alice2\r\n", False),
        ({"Retry-After": "1"}, b"X-Api-Key: alice\r\n", b"X-Api-Key: bob\r\n", False),
        ({}, ALICE, ALICE, False),
    ],
)
def test_only_the_key_that_was_told_to_wait_is_held(monkeypatch, reply_headers, first_key, second_key, is_held):
    monkeypatch.setattr(reply_writer, "SHORTEST_RETRY_AFTER_S", 3600)

    async def run():
        state = ServerState()
        config = uvicorn.Config(Response(headers=reply_headers), interface="asgi3", log_config=None)
        connection = Connection(config, state, {})
        connection.timeout_s = 3600
        connection._turnstile = turnstile = Mock()
        connection.connection_made(Mock(is_closing=lambda: False, get_extra_info=lambda *_: None))

        connection.data_received(b"POST / HTTP/1.1\r\n" + first_key + b"\r\n")
        (admit,) = turnstile.enter.call_args.args
        admit()
        await asyncio.gather(*state.tasks)
        connection.data_received(b"POST / HTTP/1.1\r\n" + second_key + b"\r\n")
        assert [call.kwargs["is_early"] for call in turnstile.enter.call_args_list] == [False, is_held]

    asyncio.run(run())
