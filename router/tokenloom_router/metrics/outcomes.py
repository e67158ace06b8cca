"""What is logged, counted and traced about each request. Never its text."""

from tokenloom_proto import tracing
from tokenloom_proto.errors import GenerationFailed, InvalidRequest, Overloaded, TokenloomError
from tokenloom_router.http.report import current_report
from tokenloom_router.metrics.request_metrics import Outcome, RequestMetrics
from tokenloom_router.request import Tag
from tokenloom_router.serving.submission import Submission

OUTCOME_ATTRIBUTE = "tokenloom.outcome"  # of an HTTP request's span


class Outcomes:
    """Records how the requests to any model end, in the server's totals and in the HTTP request's report."""

    def __init__(self, requests: RequestMetrics) -> None:
        self._requests = requests

    def refused(self, tag: Tag, outcome: Outcome) -> None:
        self._record(tag, outcome)

    def ended(self, submission: Submission) -> None:
        choices = submission.choices
        outcome = outcome_of(submission)
        seconds = submission.seconds()

        counted = [choice for choice in choices if choice.request.tag.is_counted]
        for choice in counted:
            self._requests.count_tokens(choice)
        if counted and outcome == "ok":
            longest = max(choice.num_tokens for choice in choices)
            self._requests.count_durations(seconds | {"mean_time_per_token": seconds["inference"] / max(1, longest)})

        self._record(choices[0].request.tag, outcome)
        _report(submission, outcome)
        _end_span(submission, seconds["queue"])

    def _record(self, tag: Tag, outcome: Outcome) -> None:
        if span := tracing.current.get():
            span.attributes[OUTCOME_ATTRIBUTE] = outcome
        if tag.is_counted:
            self._requests.count_outcome(outcome)
        report = current_report()
        if report.line.id is None:
            report.wants_no_line = not tag.is_logged
            if tag.is_logged:
                report.line.id = tag.id
                report.line.conversation_id = tag.conversation_id


def outcome_of(submission: Submission) -> Outcome:
    if submission.error:
        return outcome_of_error(submission.error)
    is_dropped = any(choice.finish == "abort" for choice in submission.choices)
    return "dropped" if is_dropped else "ok"


def outcome_of_error(error: TokenloomError) -> Outcome:
    if isinstance(error, Overloaded):
        return "overloaded"
    return "validation" if isinstance(error, InvalidRequest) else "generation"


def _report(submission: Submission, outcome: Outcome) -> None:
    """An HTTP request may have several submissions, such as the lines of a batch. Its line has their sums."""
    report = current_report()
    line = report.line
    choices = submission.choices
    line.adapter = line.adapter or choices[0].request.adapter or None
    line.prompt_tokens = (line.prompt_tokens or 0) + sum(len(choice.prompt_ids) for choice in choices)
    line.cached_tokens = (line.cached_tokens or 0) + sum(choice.cached_tokens for choice in choices)
    line.generated_tokens = (line.generated_tokens or 0) + sum(choice.num_tokens for choice in choices)
    first_tokens_at = [timer.first_token_at for timer in submission.token_timers.values() if timer.first_token_at]
    if first_tokens_at and line.time_to_first_token is None:
        line.time_to_first_token = min(first_tokens_at) - submission.received_at
    # Any other error is noted where it is sent, since a batch tries a line again, or has the error in its reply.
    if isinstance(submission.error, GenerationFailed):
        report.note_error(submission.error)
    elif outcome == "dropped" and not line.reason:
        line.outcome = outcome


def _end_span(submission: Submission, queue_s: float) -> None:
    span = submission.span
    span.error = type(submission.error).__name__ if submission.error else ""
    span.attributes |= {
        "gen_ai.usage.input_tokens": sum(len(choice.prompt_ids) for choice in submission.choices),
        "gen_ai.usage.output_tokens": sum(choice.num_tokens for choice in submission.choices),
        "gen_ai.response.id": submission.choices[0].request.tag.id,
        "tokenloom.sequences": len(submission.choices),
    }
    span.add_phase("validation", submission.received_at, submission.validated_at)
    span.add_phase("queue", submission.validated_at, submission.validated_at + queue_s)
    span.end()
