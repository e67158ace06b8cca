"""Gets a step its grammars' masks, within a bounded time.

Quick masks are computed in the step. Slow ones, and those for which no time is left, go to a worker thread. A sequence
whose mask is late draws nothing, and its token is computed again in the next step, so no answer changes.
"""

import concurrent.futures
import time
from array import array
from typing import NamedTuple

from tokenloom_shard.guidance.grammars import Constraint

STEP_S = 0.1  # that a step spends on masks, and waits for them
QUICK_S = 0.01  # a mask is expected to take as long as its sequence's last one

_worker = concurrent.futures.ThreadPoolExecutor(1)


class MaskRequest(NamedTuple):
    constraint: Constraint
    unread: "array[int]"  # the reply's tokens that the constraint has not read yet
    may_be_late: bool  # whether the sequence's last token can be computed again on its own


def advance_constraints(requests: list[MaskRequest]) -> None:
    """Bring each constraint up to its sequence's last token. One that is still `advancing` afterwards is late."""
    deadline = time.monotonic() + STEP_S
    for constraint, unread, may_be_late in sorted(requests, key=lambda request: request.constraint.last_cost_s):
        if constraint.advancing or not unread:
            continue
        is_quick = constraint.last_cost_s < QUICK_S and time.monotonic() < deadline
        if is_quick or not may_be_late:
            constraint.advance(unread)
        else:
            constraint.advancing = _worker.submit(constraint.advance, unread)

    constraints = [request.constraint for request in requests]
    if awaited := [constraint.advancing for constraint in constraints if constraint.advancing]:
        concurrent.futures.wait(awaited, max(0.0, deadline - time.monotonic()))
    for constraint in constraints:
        if constraint.advancing and constraint.advancing.done():
            constraint.advancing = None
