"""One served model: all that the dialects know of it, and a request's way from its prompts into the queue."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from tokenloom_proto import rules
from tokenloom_proto.errors import InvalidRequest, NotFound, TokenloomError
from tokenloom_proto.key_limits import Account
from tokenloom_proto.keys import salt_in_group
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.audit.auditor import Auditor
from tokenloom_router.dispatch.dispatcher import Dispatcher
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.places import Place
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.supervisor import FleetSupervisor
from tokenloom_router.dispatch.synchronizer import Synchronizer
from tokenloom_router.listing import Listing
from tokenloom_router.prompts import request_limits
from tokenloom_router.prompts.capabilities import task_name
from tokenloom_router.prompts.formats.detection import ModelFormat, find_format
from tokenloom_router.prompts.media import MediaJob, MediaRoom
from tokenloom_router.prompts.validation import validate
from tokenloom_router.request import Media, Request, Sender, ValidRequest
from tokenloom_router.serving.administration import Administration
from tokenloom_router.serving.choice import Choice, make_choices
from tokenloom_router.serving.descriptions import ModelLoad, ReplicaStatus, RequestOptions
from tokenloom_router.serving.guidance import compile_guidance
from tokenloom_router.serving.model_files import ModelFiles
from tokenloom_router.serving.names import ModelNames, initial_adapters
from tokenloom_router.serving.observer import Observer
from tokenloom_router.serving.open_submissions import OpenSubmissions
from tokenloom_router.serving.payment import admit
from tokenloom_router.serving.sessions import Sessions
from tokenloom_router.serving.submission import Submission
from tokenloom_router.workers import off_loop
from tokenloom_text.pooling_config import PoolingConfig, Task, read_pooling_config


class ServedModel:
    """Owns one model's tokenizer, chat template, sessions, queue and replicas. It holds nothing of the server's.

    Its public names are the dialects' whole interface. Fields and properties never fail. What only a shard knows comes
    from a method, which raises `Unavailable` while no replica serves. Changes go through `admin`.
    """

    def __init__(
        self, listing: Listing, files: ModelFiles, observer: Observer, is_name_taken: Callable[[str], bool]
    ) -> None:
        """`is_name_taken` says whether a name means another model, or an adapter of another."""
        settings = listing.settings
        names = ModelNames(listing)  # the callback below must not keep `self`, or a removed model would not be freed
        self._names = names
        self.id = listing.model_id
        self.names = self._names.listed
        self.folder = listing.folder
        self.options = RequestOptions.from_settings(settings)
        self.sessions = Sessions()

        self._facts = listing.facts
        self._addresses = listing.addresses
        self._settings = settings
        self._observer = observer
        self._format_lock = threading.Lock()
        self._fleet = Fleet(awaits_restarts=not listing.is_essential)
        self._synchronizer = Synchronizer(self._fleet, initial_adapters(listing))
        self._dispatcher = Dispatcher(self._fleet, Queue(settings.max_concurrent_requests))
        self._submissions = OpenSubmissions()
        self.auditor = Auditor(settings, self._fleet, self._synchronizer)
        self.admin = Administration(
            fleet=self._fleet,
            synchronizer=self._synchronizer,
            dispatcher=self._dispatcher,
            submissions=self._submissions,
            is_name_taken=lambda name: names.is_reserved(name) or is_name_taken(name),
        )
        self._use_files(files)
        observer.watch(self._fleet, self._dispatcher.queue)

    # Its life.

    async def run(self, on_serving: Callable[[], None]) -> None:
        """Keeps the replicas connected, until it is cancelled. It runs once for each load."""
        supervisor = FleetSupervisor(self._fleet, self._synchronizer, self._dispatcher, self._settings)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(supervisor.run(self._addresses))
            if self._settings.audit_rate:
                tasks.create_task(self.auditor.run(self._addresses))
            await off_loop(self.reply_format)
            await self._fleet.has_started.wait()
            on_serving()

    def replace_files(self, files: ModelFiles) -> None:
        """Takes another tokenizer while the model is unloaded. Sessions hold the old one's token ids, so they end."""
        self.sessions.close_all()
        self._fleet.forget_model()
        self._use_files(files)

    def _use_files(self, files: ModelFiles) -> None:
        self.files = files
        self.tokenizer = files.tokenizer
        self.chat_template = files.chat_template
        self.generation_config = files.generation_config
        self.found_format: ModelFormat | None = None  # what `reply_format` returns, once that is known
        self._pooling_config: PoolingConfig | None = None
        self._media_room = MediaRoom(self._fleet, self.tokenizer, self._settings)

    def fail_all(self, cause: str) -> None:
        """Ends every sequence that waits or runs with an error."""
        self._dispatcher.fail_all(cause)

    # What it is.

    @property
    def is_serving(self) -> bool:
        """Whether a replica takes sequences, or they can wait for one, so that `require_info` would succeed."""
        return bool(self._fleet.serving) or self._fleet.expects_replica

    @property
    def is_ready(self) -> bool:
        """Whether a replica takes sequences and is not stuck."""
        return self._fleet.is_ready

    @property
    def adapters(self) -> Mapping[str, str]:
        """The folder of each loaded adapter, by name."""
        return self._synchronizer.adapters

    @property
    def weights_folder(self) -> str | None:
        """Where the weights came from, if they have been updated."""
        return self._synchronizer.weights_folder

    def weight_version(self, fingerprint: str = "") -> str:
        """Returns the version of the weights that have this fingerprint, or by default of those that serve."""
        return self._synchronizer.weight_version(fingerprint)

    @property
    def last_info(self) -> pb.InfoResponse:
        """The shards' last description of the model. It is empty until one has served."""
        return self._fleet.last_info

    def require_info(self) -> pb.InfoResponse:
        """Returns the shards' description of the model."""
        return self._fleet.require_info()

    def prompt_info(self) -> pb.InfoResponse:
        """Returns the same, or for an unloaded model the part of it that rendering and tokenizing text need."""
        if self._facts.outlines_prompts and not self.is_serving:
            return self._facts.outline()
        return self.require_info()

    def pooling_config(self) -> PoolingConfig:
        """Returns how the model pools. It must be one that does."""
        if self._pooling_config is None:
            task = cast(Task, task_name(self.require_info().tasks[0]))
            self._pooling_config = read_pooling_config(self.folder, task)
            assert self._pooling_config
        return self._pooling_config

    def reply_format(self) -> ModelFormat:
        """Returns how the model writes chat replies. The first call renders its template, so make it off the loop."""
        with self._format_lock:
            if not self.found_format:
                self.found_format = find_format(self.chat_template, self.folder, self.tokenizer, self._settings)
            return self.found_format

    def max_input_tokens(self) -> int:
        return request_limits.max_input_tokens(self.prompt_info(), self._settings)

    def replicas(self) -> list[ReplicaStatus]:
        return [_status(replica) for replica in self._fleet.replicas]

    async def load(self) -> ModelLoad:
        """Asks the replicas how busy they are."""
        is_restarting = self._fleet.expects_replica and not self._fleet.serving
        loads = {} if is_restarting else await self._fleet.loads()
        queue = self._dispatcher.queue
        return ModelLoad(
            replicas=[(_status(replica), loads.get(replica)) for replica in self._fleet.replicas],
            num_open_sequences=len(queue.tickets),
            num_waiting_sequences=len(queue.waiting),
        )

    # What a body may ask for.

    def check_name(self, name: str) -> str:
        """Refuses a body's `model` unless it means this model or an adapter, and returns the name to reply with."""
        if name in self.names or self.adapter_for(name):
            return name
        if self._names.is_reserved(name):
            return self.names[0]
        raise NotFound(f"The model `{name[:200]}` does not exist. This server has `{self.names[0]}`.")

    def adapter_for(self, name: str) -> str:
        """Returns the adapter that a body's `model` names, by itself or as SGLang's model:adapter, or else ""."""
        return self._names.adapter_in(name, self.adapters)

    def check_count(self, num_sequences: int, field: str) -> None:
        """Refuses too many sequences. A dialect calls this before it makes a `Request` of each of a list's prompts."""
        request_limits.check_count(num_sequences, self._settings, field)

    async def expand(self, prompt: str, media: Sequence[Media], field: str) -> str:
        """Returns the text that is tokenized for a prompt with media."""
        for item in media:  # a model that takes none need not be loaded to say so
            rules.check_modality(item.kind, self.prompt_info(), field)
        with contextlib.closing(MediaJob(self._media_room)) as job:
            expanded = await job.expand(Request(prompt=prompt, media=media, names={"prompt": field}))
        return str(expanded.prompt)

    # A request's life: reserve, submit, close.

    async def wait_for_room(self, sender: Sender) -> None:
        """Returns once `reserve` would succeed."""
        await self._dispatcher.queue.places.wait_for_room(sender.name)

    def reserve(self, sender: Sender, requests: Sequence[Request] = ()) -> Place:
        """Takes a place in the queue, or refuses. The requests, if there are any yet, name a refusal in the log."""
        try:
            return self._dispatcher.queue.places.reserve(sender.name)
        except TokenloomError as error:
            self._observer.refused(requests or [Request(prompt="")], error)
            raise

    async def submit(
        self,
        sender: Sender,
        requests: Sequence[Request],
        place: Place,
        received_at: float,
        waited_s: float,
        account: Account | None,
    ) -> Submission:
        """Prepares and queues one HTTP request's prompts. It takes the place over. Pass the result to `close`.

        `waited_s` is how long the request has waited for the model to load. `account` pays for the tokens.
        """
        media = MediaJob(self._media_room, sender.tenant)
        try:
            valid_requests = await self._prepare(sender, requests, media)
            self._check_adapters(requests)  # last, with no wait after it, so that an unloading cannot miss them
            self._dispatcher.queue.places.count_sequences(place, sum(request.n for request in requests))
            submission = Submission(
                make_choices(valid_requests, self.tokenizer),
                self._dispatcher,
                self._settings,
                sender=sender,
                place=place,
                meter=admit(account, valid_requests, self.last_info.limits) if account else None,
                auditor=self.auditor,
                received_at=received_at,
                waited_s=waited_s,
                time_tokens=self._observer.time_tokens,
                on_choice_finished=self._submissions.on_choice_finished,
            )
        except BaseException as error:
            place.release()
            media.close()
            if isinstance(error, TokenloomError):
                self._observer.refused(requests, error)
            raise
        self._submissions.add(submission, media)
        return submission

    def abort(self, is_meant: Callable[[Choice], bool] | None = None, tenant: str | None = None) -> None:
        """Ends the open choices that are meant, or by default all. With a tenant, it ends only that one's."""
        self._submissions.abort(is_meant, tenant)

    def close(self, submission: Submission) -> None:
        """Releases whatever of a submission still runs, and all that it holds."""
        submission.close()
        self._submissions.remove(submission)
        self._observer.ended(submission)
        for choice in submission.choices:
            self.sessions.settle(choice)
            choice.close()

    async def _prepare(self, sender: Sender, requests: Sequence[Request], media: MediaJob) -> list[ValidRequest]:
        """Does all that can refuse a request, so that no header has been sent when it does."""
        expanded = [await media.expand(request) for request in requests]
        valid_requests = await off_loop(validate, expanded, self.tokenizer, self.require_info(), self._settings)
        for valid in valid_requests:
            valid.sequence.cache_salt = salt_in_group(sender.cache_group, valid.sequence.cache_salt)
        await compile_guidance(valid_requests, self._fleet)
        embedded_with = None
        while embedded_with != self.require_info().fingerprint:  # an update meanwhile replaces the media encoders too
            embedded_with = self.require_info().fingerprint
            for valid in valid_requests:
                await media.embed(valid)
            await self._submissions.pass_gate()
        return valid_requests

    def _check_adapters(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.adapter and request.adapter not in self.adapters:
                problem = f"names {request.adapter[:200]!r}, which is not a loaded adapter"
                raise InvalidRequest(problem, "adapter").renamed(request.names)


def _status(replica: Replica) -> ReplicaStatus:
    return ReplicaStatus(
        address=replica.address,
        role=replica.info.role,
        fingerprint=replica.info.fingerprint,
        is_serving=replica.is_serving and not replica.is_leaving,
    )
