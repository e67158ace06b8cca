"""The served model, as the dialects see it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, NotFound, StartupError, TokenloomError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.metrics.requests import Observer
from tokenloom_router.prompts.capabilities import task_name
from tokenloom_router.prompts.chat_template import load_chat_template
from tokenloom_router.prompts.media import MediaJob, MediaRoom
from tokenloom_router.prompts.tokenizer import PacedTokenizer
from tokenloom_router.prompts.validation import validate
from tokenloom_router.request import Media, Request, ValidRequest
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.sessions import Sessions
from tokenloom_router.serving.submission import Submission
from tokenloom_router.settings import RouterSettings
from tokenloom_router.workers import off_loop
from tokenloom_text.files import read_json
from tokenloom_text.pooling_config import PoolingConfig, Task, read_pooling_config

DRAIN_TIMEOUT_S = 300
PLACEHOLDER_NAMES = ("", "tgi", "dummy")  # what TGI's clients send for "the served model"


class Model:
    def __init__(self, model_id: str, folder: Path, addresses: list[str], settings: RouterSettings) -> None:
        self.id = model_id
        self.names = settings.served_model_name or [model_id]
        self.folder = folder
        self.revision = folder.name if folder.parent.name == "snapshots" else None  # in the hub's cache
        self.created = int(time.time())
        self.settings = settings
        self.tokenizer = PacedTokenizer(folder)
        self.chat_template = load_chat_template(folder, settings.chat_template)
        has_defaults = settings.generation_config == "auto"
        self.generation_config = read_json(folder / "generation_config.json", required=False) if has_defaults else {}
        self.generation_config.update(settings.override_generation_config)
        self.fleet = Fleet(addresses, dict(entry.split("=", 1) for entry in settings.lora_adapters), settings)
        if taken := self.fleet.adapters.keys() & {*self.names, *PLACEHOLDER_NAMES}:
            raise StartupError(f"--lora-adapters {min(taken)}: that name means the model itself")
        self.queue = Queue(self.fleet, settings.max_concurrent_requests)
        self.observer = Observer(settings, self.queue)
        self.sessions = Sessions()
        self.body_bytes = 0  # of open requests
        self.is_stopping = False
        self.num_held = 0  # calls that wait for `drained` to end
        self._media = MediaRoom(self.fleet, self.tokenizer, settings)
        self._calls: dict[Submission, MediaJob] = {}
        self._changing: set[str] = set()  # adapters that are being loaded or unloaded
        self._is_open = asyncio.Event()
        self._is_open.set()

    @property
    def is_ready(self) -> bool:
        return not self.is_stopping and not self.fleet.stuck.issuperset(self.fleet.serving)

    @cached_property
    def recipe(self) -> PoolingConfig:
        """Of a model that pools."""
        recipe = read_pooling_config(self.folder, cast(Task, task_name(self.fleet.info.tasks[0])))
        assert recipe
        return recipe

    def check_name(self, name: str) -> str:
        """The name to reply with."""
        if self.adapter_for(name):
            return name
        if name not in (*self.names, *PLACEHOLDER_NAMES):
            raise NotFound(f"The model `{name[:200]}` does not exist. This server has `{self.names[0]}`.")
        return name if name in self.names else self.names[0]

    def adapter_for(self, name: str) -> str:
        """The adapter that a body's `model` names, if any: by itself, or as SGLang's model:adapter."""
        spellings = [name, *(name.removeprefix(f"{base}:") for base in self.names)]
        return next(filter(self.fleet.adapters.__contains__, spellings), "")

    async def load_adapter(self, name: str, folder: str, replaces: bool) -> None:
        """Requests that are running keep the weights that they began with."""
        if name in (*self.names, *PLACEHOLDER_NAMES) or (name in self.fleet.adapters and not replaces):
            raise InvalidRequest(f"The name {name!r} is in use")
        with self._change(name):
            async with self.queue.unsplit(name):
                await self.fleet.load_adapter(name, folder)

    async def unload_adapter(self, name: str) -> None:
        """New requests are refused at once. Those that are open may finish."""

        def is_user(choice: Choice) -> bool:
            return choice.request.adapter == name and not choice.finish

        with self._change(name):
            if not self.fleet.adapters.pop(name, None):
                raise NotFound(f"The adapter {name[:200]!r} is not loaded")
            deadline, users = time.monotonic() + DRAIN_TIMEOUT_S, [c for call in self._calls for c in call.choices]
            while (users := list(filter(is_user, users))) and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            self.abort(is_user)
            await self.fleet.unload_adapter(name)

    def reserve(self, holder: object, requests: Sequence[Request]) -> None:
        """A place in the queue, so that no request is prepared only to be refused. The holder must give it up."""
        if holder not in self.queue.reserved:
            try:
                self.queue.check_room()
            except TokenloomError as error:
                self.observer.refused(requests or [Request(prompt="")], error)
                raise
            self.queue.reserved.add(holder)

    async def submit(self, requests: Sequence[Request], received_at: float, holder: object) -> Submission:
        """Pass the call to `close` in the end."""
        self.reserve(holder, requests)
        media, call = MediaJob(self._media), None
        try:
            requests = [await media.expand(request) for request in requests]
            valid = await off_loop(validate, requests, self.tokenizer, self.fleet.info, self.settings)
            await self._prepare(valid)
            weights = None
            while weights != self.fleet.info.fingerprint:  # an update meanwhile has replaced the towers too
                weights = self.fleet.info.fingerprint
                for one in valid:
                    await media.embed(one)
                await self._wait_until_open()
            for request in requests:  # last, so that an unloading cannot miss the call
                if request.adapter and request.adapter not in self.fleet.adapters:
                    problem = f"names {request.adapter[:200]!r}, which is not a loaded adapter"
                    raise InvalidRequest(problem, "adapter").renamed(request.names)
            self.queue.reserved.remove(holder)
            call = Submission(valid, self.tokenizer, self.queue, self.settings, received_at)
        except TokenloomError as error:
            self.observer.refused(requests, error)
            raise
        finally:
            if not call:
                media.close()
        self._calls[call] = media
        return call

    async def expand(self, prompt: str, media: Sequence[Media], name: str) -> str:
        """The text that is tokenized for a prompt with media."""
        with contextlib.closing(MediaJob(self._media)) as job:
            return str((await job.expand(Request(prompt=prompt, media=media, names={"prompt": name}))).prompt)

    def close(self, call: Submission) -> None:
        call.close()
        self._calls.pop(call).close()
        self.observer.ended(call)
        for choice in call.choices:
            self.sessions.settle(choice)
            choice.close()

    def abort(self, is_meant: Callable[[Choice], bool] = lambda _: True) -> None:
        for call in self._calls:
            call.abort(is_meant)

    @contextlib.asynccontextmanager
    async def drained(self, aborts: bool) -> AsyncIterator[None]:
        """Within this nothing runs, and new calls wait."""
        if not self._is_open.is_set():
            raise InvalidRequest("Another update is under way")
        self._is_open.clear()
        try:
            if aborts:
                self.abort()
            deadline = time.monotonic() + DRAIN_TIMEOUT_S
            while self.queue.tickets:
                if time.monotonic() > deadline:
                    raise InvalidRequest(f"Requests still run after {DRAIN_TIMEOUT_S} s; set `abort_all_requests`")
                await asyncio.sleep(0.02)
            yield
        finally:
            self._is_open.set()

    @contextlib.contextmanager
    def _change(self, adapter: str) -> Iterator[None]:
        if adapter in self._changing:
            raise InvalidRequest(f"The adapter {adapter!r} is being loaded or unloaded")
        self._changing.add(adapter)
        try:
            yield
        finally:
            self._changing.remove(adapter)

    async def _prepare(self, valid: list[ValidRequest]) -> None:
        """So that a bad grammar is refused before any header is sent."""
        prepared = set()
        for one in {id(one.shared): one for one in valid if rules.needs_preparing(one.shared.fields)}.values():
            fields = one.shared.fields
            key = (fields.grammar.SerializeToString(), fields.processor.SerializeToString())
            if key in prepared:
                continue
            prepared.add(key)
            given = {f.name: value for f, value in fields.ListFields() if f.name in ("grammar", "processor")}
            try:
                await self.fleet.ask_one("Prepare", pb.PrepareRequest(**given), key)
            except InvalidRequest as error:
                raise error.renamed(one.request.names) from None

    async def _wait_until_open(self) -> None:
        while not self._is_open.is_set():
            self.num_held += 1
            try:
                await self._is_open.wait()
            finally:
                self.num_held -= 1
