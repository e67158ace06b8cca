"""A response, whole or as a stream of events."""

import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal

from typing_extensions import TypedDict

from tokenloom_proto.errors import TokenloomError
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.via_chat import Phase, section_events
from tokenloom_router.dialects.responses.items import Item
from tokenloom_router.dialects.responses.output import Event, OutputOptions, Status, output_item
from tokenloom_router.http.report import current_report
from tokenloom_router.prompts.formats.parser import Section
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.submission import Submission

Keep = Callable[[JsonObject, list[JsonObject]], bool]  # stores a response's own fields and its output, if it can


class ResponseUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class ResponseReply(TypedDict):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[Item]
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None
    usage: ResponseUsage | None
    store: bool


class ResponseEvent(TypedDict):
    type: str
    sequence_number: int


class ResponseRenderer:
    """Renders a submission of one choice, and has it stored before the client learns of its end."""

    def __init__(
        self, submission: Submission, settings: JsonObject, head: JsonObject, options: OutputOptions, keep: Keep | None
    ) -> None:
        """`settings` and `head` are fields of the response that are known beforehand. `keep` gets only the latter."""
        self._submission = submission
        self._choice = submission.choices[0]
        self._settings = settings
        self._options = options
        self._keep = keep
        self._is_stored = keep is not None
        self._is_cancelled = False
        self._sequence_numbers = itertools.count()
        self._head = head | {"id": self._choice.request.tag.id, "object": "response", "created_at": int(time.time())}

    def finish(self) -> None:
        """Stores the response as it stands, unless that was done before.

        A client that leaves a stream may keep the items that it has seen, and refer to them in its next turn.
        """
        keep = self._keep
        if keep is None:
            return
        self._keep = None
        self._is_cancelled = not self._choice.finish
        self._is_stored = keep(self._own_fields(), self._output(replace(self._options, logprobs=None)))

    def response(self) -> JsonObject:
        """Returns the response as it stands now."""
        return self._settings | self._own_fields() | {"output": self._output(self._options)}

    async def stream(self) -> AsyncIterator[Iterable[JsonObject]]:
        """An error ends the stream with a failed response, and not with the usual error event."""
        yield self._numbered((kind, {"response": self.response()}) for kind in ("created", "in_progress"))
        try:
            async for events in section_events(self._submission, self._item_events):
                yield self._numbered(events)
        except TokenloomError as error:  # the response has it from the submission
            current_report().note_error(error)
        self.finish()
        last = self.response()
        kind = "completed" if self._is_capped_text else last["status"]
        yield self._numbered([(kind, {"response": last})])

    def heartbeat(self) -> JsonObject:
        """Returns an event that says only that the response is under way. Codex gives up on a stream without any."""
        (event,) = self._numbered([("in_progress", {"response": self._settings | self._own_fields() | {"output": []}})])
        return event

    def _numbered(self, events: Iterable[Event]) -> list[JsonObject]:
        numbers = self._sequence_numbers
        return [{"type": f"response.{kind}", "sequence_number": next(numbers), **fields} for kind, fields in events]

    def _item_events(self, phase: Phase, section: Section, text: str) -> Iterator[Event]:
        item = output_item(section, self._options)
        if phase == "start":
            return item.start()
        return item.delta(text) if phase == "delta" else item.stop(self._status_of(section))

    def _own_fields(self) -> JsonObject:
        choice = self._choice
        error = self._submission.error
        is_out_of_tokens = choice.finish == "length" and not self._is_prewarming
        return self._head | {
            "status": self._status(),
            "incomplete_details": {"reason": "max_output_tokens"} if is_out_of_tokens else None,
            "error": {"code": "server_error", "message": str(error)} if error else None,
            "usage": _usage(choice) if choice.finish else None,
            "store": self._is_stored,
        }

    def _output(self, options: OutputOptions) -> list[JsonObject]:
        items = (output_item(section, options).whole(self._status_of(section)) for section in self._choice.sections)
        return [item for item in items if item]

    @property
    def _is_prewarming(self) -> bool:
        stopping = self._choice.request.stopping
        return stopping.HasField("max_new_tokens") and stopping.max_new_tokens == 0

    @property
    def _is_capped_text(self) -> bool:
        """Whether the server's cap, and no limit of the client's, cut a text short.

        Codex takes the event `response.incomplete` for a failed turn, and would try again to the same end.
        """
        choice = self._choice
        is_in_text = bool(choice.sections) and choice.sections[-1].kind == "text"
        return choice.is_capped and is_in_text and self._settings["max_output_tokens"] is None

    def _status(self) -> str:
        if self._submission.error:
            return "failed"
        if not self._choice.finish:
            return "cancelled" if self._is_cancelled else "in_progress"
        return "incomplete" if self._choice.is_cut and not self._is_prewarming else "completed"

    def _status_of(self, section: Section) -> Status:
        is_cut = section is self._choice.sections[-1] and (self._choice.is_cut or self._is_cancelled)
        return "incomplete" if is_cut else "completed"


def _usage(choice: Choice) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=len(choice.prompt_ids),
        output_tokens=choice.num_tokens,
        total_tokens=len(choice.prompt_ids) + choice.num_tokens,
        input_tokens_details={"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
        output_tokens_details={"reasoning_tokens": choice.reasoning_tokens},
    )
