"""One HTTP request as its handler sees it: its body, its dialect's errors, and all that it holds until it ends."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp

from tokenloom_proto.errors import Overloaded, TokenloomError, TooLarge, Unauthorized, Unavailable
from tokenloom_proto.key_limits import Account
from tokenloom_router.dispatch.places import Place
from tokenloom_router.http.access import Access, caller_of, check_access, identify, sender_of
from tokenloom_router.http.compression import expanded
from tokenloom_router.http.json_body import read_object
from tokenloom_router.http.model_name import adapter_in_body, name_in
from tokenloom_router.http.refusal import refusal
from tokenloom_router.http.replies import ErrorFormat
from tokenloom_router.request import Request, Sender
from tokenloom_router.serving.listed_model import ListedModel
from tokenloom_router.serving.registry import Task
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.serving.server import Server
from tokenloom_router.serving.submission import Submission, time_left, timed_out
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import off_loop, work_for

INLINE_BYTES = 2**14  # a body up to this size is read and checked on the event loop

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class BodyType(Protocol[T_co]):
    """The class of a dialect's request body."""

    def parse(self, data: dict[str, Any], /) -> T_co: ...


@dataclass(eq=False)
class Exchange:
    """Owns what one HTTP request holds: its body's memory, its model, its place in the queue, and its submissions.

    Whoever makes one closes it, however the request ends. That releases all of them, so a handler never has to.
    """

    server: Server
    http: HttpRequest
    errors: ErrorFormat  # a route that several dialects share changes it once it knows which
    body: bytes = b""
    sender: Sender = field(default_factory=Sender)

    # A handler may set these.
    error_stream_end: bytes | None = None  # if set, a refusal is a 200 whose stream has the error, and then this
    survives_disconnect: bool = False  # the handler runs on if its client goes away
    adapter: str = ""  # it beats the one that the body names
    session: str = ""  # the requests of a session stay on one replica

    _received_at: float = field(default_factory=time.monotonic)
    _account: Account | None = None  # of its key
    _is_counted_as_open: bool = False
    _listed: ListedModel | None = None
    _holds_model: bool = False
    _waited_s: float = 0  # for the model to load
    _submissions: list[Submission] = field(default_factory=list)
    _place: Place | None = None
    _num_body_bytes: int = 0  # held of the server's memory for bodies
    _json: dict[str, Any] | TokenloomError = field(default_factory=dict)
    _json_source: bytes | None = None  # the body that `_json` was read from

    @property
    def listed(self) -> ListedModel:
        """The model that has been chosen. Until one is, it is the first."""
        return self._listed or self.server.models.choose("any")

    @property
    def model(self) -> ServedModel:
        """What serves that model. A route without a `task` must call `choose_model` first."""
        served = self.listed.served
        if not served:
            raise Unavailable("The model is not loaded")
        return served

    @property
    def settings(self) -> RouterSettings:
        """The chosen model's settings, which include the server's. Until one is chosen, they are the server's."""
        return self._listed.listing.settings if self._listed else self.server.settings

    async def choose_model(self, task: Task, name: str | None = None, loads: bool = True) -> ListedModel:
        """Chooses the model of this name, or else the one that the request names, or else the first that can.

        It waits for the model to load, and holds it until the exchange is closed. If `loads` is false, it gives only
        the tokenizer and the template, and that does not count as use. A later call replaces this choice.
        """
        models = self.server.models
        if name is None and not models.is_sole:
            name = self.named_model()
        listed = models.choose(task, name)
        if listed is not self._listed:
            self._release_model()  # two requests that each held one model and waited for the other would never end
            self._listed = listed
            listed.observer.chosen()
        if loads and not self._holds_model:
            if not listed.residency.try_hold(self):
                await self._wait_for_load(listed)
            self._holds_model = True
        if not listed.served:
            await listed.require_served()
        return listed

    def named_model(self) -> str:
        """Returns the name by which the request calls a model or an adapter, or else ""."""
        models = self.server.models
        body = self.json_if_loaded
        if self.adapter and models.find(self.adapter):
            return self.adapter
        if in_body := name_in(body, models):
            return in_body
        if in_query := name_in(self.http.query_params, models):
            if listed := models.find(in_query):  # no dialect reads the query, and the base model must not answer
                self.adapter = self.adapter or listed.adapter_for(in_query)
            return in_query
        return adapter_in_body(body, models)

    async def _wait_for_load(self, listed: ListedModel) -> None:
        settings = listed.listing.settings
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(time_left(settings, self._received_at)) as request_timeout:
                async with asyncio.timeout(settings.queue_timeout):
                    await listed.residency.wait_to_hold(self, self.sender.name)
        except TimeoutError:
            if request_timeout.expired():
                raise timed_out(settings) from None
            problem = f"`{listed.names[0]}` was not loaded within {settings.queue_timeout:g} s"
            raise Overloaded(f"Model is overloaded: {problem}") from None
        self._waited_s = time.monotonic() - started_at

    def part(self, body: bytes) -> "Exchange":
        """Returns an exchange for one of several requests in this one's body. Close it before this one.

        It chooses its own model, so this one must hold none: the part's might have to wait for that memory.
        """
        assert not self._holds_model
        return Exchange(
            self.server, self.http, self.errors, body, self.sender, adapter=self.adapter, _account=self._account
        )

    def authorize(self, access: Access) -> None:
        """Learns the sender from the request's key, and refuses unless that gives this access."""
        key = None if access == "anyone" else identify(self.http, self.server)
        if key:
            self.sender = sender_of(key, self.server.settings)
            self._account = self.server.limiter.account(key)
        work_for(self.sender.name)
        check_access(self.http, key, access, self.server.settings)

    def count_as_open(self) -> None:
        """Counts the request toward its key's limit on open requests until the exchange is closed, or refuses."""
        if self._account:
            self._account.open_request()
            self._is_counted_as_open = True

    @property
    def caller(self) -> str:
        """Stands for the key that the request came with. What a caller stores is hidden from all others."""
        return caller_of(self.http, self.sender, self.server.settings)

    async def read_body(self) -> None:
        """The limits apply to what a compressed body expands to, as well as to what is sent."""
        encoding = ", ".join(self.http.headers.getlist("content-encoding"))
        pieces = []
        self._check_size(int(self.http.headers.get("content-length", 0)))
        async for piece in expanded(self._received_chunks(), encoding):
            pieces.append(piece)
            self._check_size(self._num_body_bytes + len(piece))
            self.hold_bytes(len(piece))
        self.body = b"".join(pieces).removeprefix(codecs.BOM_UTF8)
        self._received_at = time.monotonic()

    def hold_bytes(self, num_bytes: int) -> None:
        """Counts bytes toward the server's memory for bodies until the exchange is closed, or refuses."""
        if not self.server.body_memory.try_hold(self.sender.tenant, num_bytes, self._num_body_bytes):
            raise Overloaded("Model is overloaded: the bodies of open requests fill --max-body-memory")
        self._num_body_bytes += num_bytes

    async def _received_chunks(self) -> AsyncIterator[bytes]:
        num_received = 0
        async for chunk in self.http.stream():
            num_received += len(chunk)
            self._check_size(num_received)
            yield chunk

    def _check_size(self, num_bytes: int) -> None:
        limit = self.settings.payload_limit
        if num_bytes > limit:
            raise TooLarge(f"The body is over the limit of {limit} bytes")

    async def load_json(self) -> None:
        """Reads a large body off the event loop. A mistake waits for `json`, since not every body need be JSON."""
        self._json = await self.at_body_size(_object_or_error, self.body)
        self._json_source = self.body

    @property
    def json(self) -> dict[str, Any]:
        """The body as a JSON object. Raises if it is not one."""
        if self._json_source is not self.body:  # not loaded, or a SageMaker handler has put another body there
            self._json = _object_or_error(self.body)
            self._json_source = self.body
        if isinstance(self._json, TokenloomError):
            raise self._json
        return self._json

    @property
    def json_if_loaded(self) -> dict[str, Any]:
        """The same, but an empty object if the request has no JSON body."""
        return self._json if isinstance(self._json, dict) else {}

    async def parse(self, kind: BodyType[T]) -> T:
        """Checks the body against a dialect's type."""
        return await self.at_body_size(kind.parse, self.json)

    async def at_body_size(self, work: Callable[..., T], *args: Any) -> T:
        """Runs work whose cost grows with the body. For a small one, a thread would cost more than the work."""
        if len(self.body) <= INLINE_BYTES:
            return work(*args)
        return await off_loop(work, *args)

    def has(self, *keys: str) -> bool:
        """Whether the body sets any of these."""
        return any(self.json.get(key) is not None for key in keys)

    def reserve(self) -> None:
        """Takes a place in the queue, or refuses now. It is for a handler that has costly work to do first."""
        self._place = self._place or self.model.reserve(self.sender)

    async def start(self, requests: Sequence[Request]) -> Submission:
        """Validates and queues requests as they are. Handlers get here through `dialects/common/submitting.py`."""
        place = self._place or self.model.reserve(self.sender, requests)
        self._place = None  # the model takes it over
        try:
            async with asyncio.timeout(time_left(self.settings, self._received_at)):
                submission = await self.model.submit(
                    self.sender, requests, place, self._received_at, self._waited_s, self._account
                )
                self._submissions.append(submission)
        except TimeoutError:
            raise timed_out(self.settings) from None
        self._check_key_remains()
        return submission

    def _check_key_remains(self) -> None:
        """Removing a key aborts its submissions, which misses a request that still waited for its body or its model."""
        name = self.sender.tenant
        if name and not self.server.keys.has_name(name):
            raise Unauthorized(f"Unauthorized: the key `{name}` has been removed")

    def refusal(self, error: TokenloomError) -> ASGIApp:
        """Returns the reply that reports the error, in the request's dialect."""
        return refusal(error, self.errors, self.error_stream_end, self.server.is_stopping)

    def close(self) -> None:
        if isinstance(self._json, TokenloomError):
            forget_frames(self._json)
        self.server.body_memory.release(self.sender.tenant, self._num_body_bytes)
        self._num_body_bytes = 0
        if self._account and self._is_counted_as_open:
            self._is_counted_as_open = False
            self._account.close_request()
        self._release_model()

    def _release_model(self) -> None:
        if self._place:
            self._place.release()
            self._place = None
        try:
            while self._submissions:
                self.model.close(self._submissions.pop())
        finally:
            if self._holds_model:
                self._holds_model = False
                self.listed.residency.release(self)


def _object_or_error(body: bytes) -> dict[str, Any] | TokenloomError:
    try:
        return read_object(body)
    except TokenloomError as error:
        forget_frames(error)
        return error


def forget_frames(error: BaseException) -> None:
    """Drops an error's tracebacks. They are in cycles with it, and would keep a refused body until a collection."""
    cause: BaseException | None = error
    while cause:
        cause.__traceback__ = None
        cause = cause.__context__
