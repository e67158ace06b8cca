"""Conversations that the server remembers: each is a tree of turns, and a turn's prompt extends its parent's tokens."""

import time
from array import array
from dataclasses import dataclass, field

from tokenloom_proto.errors import InvalidRequest, Overloaded
from tokenloom_router.choice import Choice

MAX_SESSIONS = 10_000
MAX_TOKENS = 2**26  # over all sessions
TURN_TOKENS = 256  # what a turn costs beside its tokens
IDLE_S = 3600


@dataclass(eq=False)
class Turn:
    parent: str | None
    prompt: "array[int]"
    live: Choice | None  # until `settle`
    output: "array[int]" = field(default_factory=lambda: array("i"))

    def settle(self) -> None:
        """Keep a finished choice's ids, and let go of the rest."""
        if self.live and self.live.finish:
            self.output, self.live = array("i", [token.id for token in self.live.tokens]), None


@dataclass
class Session:
    expires_at: float
    turns: dict[str, Turn] = field(default_factory=dict)  # a parent comes before its children
    num_tokens: int = 0

    def add(self, id_: str, parent: str | None, choice: Choice) -> None:
        for turn in self.turns.values():
            turn.settle()
        self.turns[id_] = Turn(parent, array("i", choice.prompt_ids), choice)
        self.num_tokens = sum(TURN_TOKENS + len(turn.prompt) + len(turn.output) for turn in self.turns.values())

    def prune(self, id_: str | None) -> set[Choice]:
        """Delete what descends from the turn, or from None everything. Gives the choices to abort, its own included."""
        gone, choices = {id_}, set()
        for name, turn in list(self.turns.items()):
            if turn.live and (name == id_ or turn.parent in gone):
                choices.add(turn.live)
            if turn.parent in gone:
                gone.add(name)
                del self.turns[name]
        return choices


class Sessions:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}

    def open(self, id_: str, lifetime_s: float = IDLE_S) -> None:
        self._check_room()
        if len(self._sessions) >= MAX_SESSIONS:
            raise Overloaded(f"{MAX_SESSIONS} sessions are open; close some")
        if id_ in self._sessions:
            raise InvalidRequest("names a session that is already open", "session_id")
        self._sessions[id_] = Session(time.monotonic() + lifetime_s)

    def find(self, id_: str) -> Session | None:
        session = self._sessions.get(id_)
        return session if session and session.expires_at > time.monotonic() else None

    def extend(self, session: Session) -> None:
        """Call before adding a turn."""
        self._check_room()
        session.expires_at = time.monotonic() + IDLE_S

    def close(self, id_: str) -> None:
        self._sessions.pop(id_, None)

    def _check_room(self) -> None:
        now = time.monotonic()
        self._sessions = {id_: session for id_, session in self._sessions.items() if session.expires_at > now}
        if sum(session.num_tokens for session in self._sessions.values()) > MAX_TOKENS:
            raise Overloaded(f"Sessions hold over {MAX_TOKENS} tokens; close some")
