"""What is counted for each model by itself."""

from collections import Counter
from collections.abc import Sequence

from tokenloom_proto import tracing
from tokenloom_proto.errors import TokenloomError
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.http.report import current_report
from tokenloom_router.listing import Listing
from tokenloom_router.metrics.histogram import Histogram
from tokenloom_router.metrics.key_usage import Account, DirectUsage, KeyUsage
from tokenloom_router.metrics.outcomes import Outcomes, outcome_of, outcome_of_error
from tokenloom_router.metrics.replica_loads import ReplicaLoads
from tokenloom_router.metrics.token_times import ModelTokenTimes, SequenceTimer, TokenTimes
from tokenloom_router.metrics.vllm_requests import VllmRequests
from tokenloom_router.request import Request
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.names import ModelNames
from tokenloom_router.serving.submission import Submission

MODEL_ATTRIBUTE = "gen_ai.request.model"  # of an HTTP request's span


class ModelMonitor:
    """The `Observer` of one listed model. It lasts as long as the listing does, so its counts outlast each load.

    It passes on to the server's totals all that it is told, so those outlast the listing too.
    """

    def __init__(
        self,
        listing: Listing,
        outcomes: Outcomes,
        server_times: TokenTimes,
        shard_totals: Counter[str],
        usage: KeyUsage,
    ) -> None:
        self.name = ModelNames(listing).listed[0]
        self.replicas = ReplicaLoads(
            listing.settings.max_concurrent_requests, shard_totals, DirectUsage(usage, self.name)
        )
        self.requests = Counter[str]()  # by outcome
        self.tokens = Counter[str]()  # prompt, cached_prompt and generated
        self.request_durations = Histogram()
        self.token_times = ModelTokenTimes()
        self.vllm_requests = VllmRequests()
        self.loads = Counter[str]()  # ok or failed
        self.load_durations = Histogram()
        self.unloads = Counter[str]()  # by reason
        self._outcomes = outcomes
        self._server_times = server_times
        self._usage = usage
        self._uncounted_times = ModelTokenTimes()  # nothing reads these

    def watch(self, fleet: Fleet, queue: Queue) -> None:
        self.replicas.watch(fleet, queue)

    # Its requests.

    def chosen(self) -> None:
        current_report().line.model = self.name
        if span := tracing.current.get():
            span.attributes[MODEL_ATTRIBUTE] = self.name

    def time_tokens(self, choice: Choice, received_at: float) -> SequenceTimer:
        if not choice.request.tag.is_counted:
            return SequenceTimer(self._uncounted_times, self._uncounted_times, received_at)
        return SequenceTimer(self.token_times, self._server_times, received_at)

    def refused(self, requests: Sequence[Request], error: TokenloomError) -> None:
        if not requests:
            return
        tag = requests[0].tag
        outcome = outcome_of_error(error)
        self._outcomes.refused(tag, outcome)
        if tag.is_counted:
            self.requests[outcome] += 1

    def ended(self, submission: Submission) -> None:
        self._outcomes.ended(submission)
        self.vllm_requests.add(submission)
        self._count_usage(submission)
        counted = [choice for choice in submission.choices if choice.request.tag.is_counted]
        for choice in counted:
            self.tokens["prompt"] += len(choice.prompt_ids)
            self.tokens["cached_prompt"] += choice.cached_tokens
            self.tokens["generated"] += choice.num_tokens
        outcome = outcome_of(submission)
        if submission.choices[0].request.tag.is_counted:
            self.requests[outcome] += 1
        if counted and outcome == "ok":
            self.request_durations.add(submission.seconds()["total"])

    def _count_usage(self, submission: Submission) -> None:
        """A client cannot opt out of this. A prompt counts once, as in a reply's `usage`, if the model has read it."""
        if not submission.sender.name:  # a probe
            return
        account = Account(submission.sender.name, self.name, "http")
        prompts_read = set()
        for choice, timer in submission.token_timers.items():
            self._usage.count_tokens(account, "generated", choice.num_tokens)
            prompt = choice.index - choice.sample
            if timer.scheduled_at and prompt not in prompts_read:
                prompts_read.add(prompt)
                self._usage.count_tokens(account, "prompt", len(choice.prompt_ids))
                self._usage.count_tokens(account, "cached_prompt", choice.cached_tokens)

    # Its loads.

    def loaded(self, seconds: float) -> None:
        self.loads["ok"] += 1
        self.load_durations.add(seconds)

    def load_failed(self) -> None:
        self.loads["failed"] += 1

    async def unloading(self) -> None:
        await self.replicas.refresh()

    def unloaded(self, reason: str) -> None:
        self.unloads[reason] += 1
