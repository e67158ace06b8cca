"""What the audit of one model has counted. `metrics/` reads it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from tokenloom_router.audit.verdict import Cause

Outcome = Literal["matched", "wrong", "undecided", "skipped", "dropped"]


@dataclass
class AuditCounts:
    """Totals since the server started. Each picked answer that finishes has one outcome in the end."""

    outcomes: Counter[Outcome] = field(default_factory=Counter)
    restarts: Counter[Cause] = field(default_factory=Counter)
    weight_checks: int = 0  # the regular ones
