"""Gets a step its grammars' masks, within a bounded time.

Quick masks are computed in the step. Slow ones, and those for which no time is left, go to a worker thread. A sequence
whose mask is late draws nothing, and its token is computed again in the next step, so no answer changes.
"""

import concurrent.futures
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokenloom_shard.guidance.grammars import Constraint

if TYPE_CHECKING:
    from tokenloom_shard.scheduler.sequence import Sequence

STEP_S = 0.1  # that a step spends on masks, and waits for them
QUICK_S = 0.01  # a mask is expected to take as long as its sequence's last one

_worker = concurrent.futures.ThreadPoolExecutor(1)


def advance_constraints(constraints: "Mapping[Sequence, Constraint]") -> None:
    """Bring each constraint up to its sequence's last token, or else set the sequence's `is_late`."""
    deadline = time.monotonic() + STEP_S
    for sequence, constraint in sorted(constraints.items(), key=lambda pair: pair[1].last_cost_s):
        if constraint.advancing or constraint.num_read == sequence.num_generated:
            continue
        unread = sequence.tokens[sequence.num_prompt + constraint.num_read :]
        is_quick = constraint.last_cost_s < QUICK_S and time.monotonic() < deadline
        if is_quick or not sequence.can_repeat_step:
            constraint.advance(unread)
        else:
            constraint.advancing = _worker.submit(constraint.advance, unread)

    if awaited := [constraint.advancing for constraint in constraints.values() if constraint.advancing]:
        concurrent.futures.wait(awaited, max(0.0, deadline - time.monotonic()))
    for sequence, constraint in constraints.items():
        if constraint.advancing and constraint.advancing.done():
            constraint.advancing = None
        sequence.is_late = constraint.advancing is not None
