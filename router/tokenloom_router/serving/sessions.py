"""Conversations that the server remembers: each is a tree of turns, and a turn's prompt extends its parent's tokens."""

import asyncio
import contextvars
from array import array
from collections import Counter
from dataclasses import dataclass, field

from tokenloom_proto.errors import InvalidRequest, Overloaded
from tokenloom_router.serving.choice import Choice

MAX_SESSIONS = 10_000
MAX_TOKENS = 2**26  # over all sessions
TURN_TOKENS = 256  # what a turn costs beside its tokens
IDLE_S = 3600  # a session closes this long after its last turn


@dataclass(eq=False)
class SessionTurn:
    """One request of a session: the ids of its prompt, which include the earlier turns, and of its reply."""

    tenant: str
    parent: str | None  # the id of the turn that it continues
    prompt: "array[int]"
    live: Choice | None  # while its request is open; after that only its ids are kept
    output: "array[int]" = field(default_factory=lambda: array("i"))

    @property
    def num_tokens(self) -> int:
        return TURN_TOKENS + len(self.prompt) + len(self.output)


@dataclass(eq=False)
class Session:
    """One conversation. A client may continue any of its turns, so they form a tree."""

    id: str
    tenant: str
    expiry: asyncio.TimerHandle
    turns: dict[str, SessionTurn] = field(default_factory=dict)  # a parent comes before its children


class Sessions:
    """Owns all the open sessions. Nothing else changes them, so `num_tokens` is always what they hold together.

    A session does not exist for any tenant but its own. When there is no room, the tenant that holds most is refused,
    and any other takes room from that one.
    """

    def __init__(self) -> None:
        self._sessions: dict[tuple[str, str], Session] = {}  # by tenant and id
        self._num_sessions = Counter[str]()  # by tenant
        self._num_tokens = Counter[str]()  # likewise
        self._live: dict[Choice, SessionTurn] = {}

    @property
    def num_tokens(self) -> int:
        return self._num_tokens.total()

    def open(self, tenant: str, id_: str, lifetime_s: float = IDLE_S) -> None:
        if self.find(tenant, id_):
            raise InvalidRequest("names a session that is already open", "session_id")
        self._make_room_for_tokens(tenant)
        if not self._make_room(tenant, self._num_sessions, MAX_SESSIONS - 1):
            raise Overloaded(f"{MAX_SESSIONS} sessions are open; close some")
        self._sessions[tenant, id_] = Session(id_, tenant, self._close_later(tenant, id_, lifetime_s))
        self._num_sessions[tenant] += 1

    def find(self, tenant: str, id_: str) -> Session | None:
        return self._sessions.get((tenant, id_))

    def extend(self, session: Session) -> None:
        """Makes a session ready for another turn: refuses if sessions hold too much, or else puts off its expiry."""
        self._make_room_for_tokens(session.tenant)
        session.expiry.cancel()
        session.expiry = self._close_later(session.tenant, session.id, IDLE_S)

    def add(self, session: Session, id_: str, parent: str | None, choice: Choice) -> None:
        """Adds a turn whose reply is under way, unless the session has been closed meanwhile."""
        if self.find(session.tenant, session.id) is not session:
            return
        if id_ in session.turns:  # two requests at once had the same id
            self._forget(session.turns[id_])
        turn = SessionTurn(session.tenant, parent, array("i", choice.prompt_ids), choice)
        session.turns[id_] = turn
        self._live[choice] = turn
        self._num_tokens[turn.tenant] += turn.num_tokens

    def settle(self, choice: Choice) -> None:
        """If the choice is a turn's, keeps its ids and lets go of the rest, such as logprobs and hidden states."""
        if turn := self._live.pop(choice, None):
            turn.output.extend(token.id for token in choice.tokens)
            turn.live = None
            self._num_tokens[turn.tenant] += len(turn.output)

    def prune(self, session: Session, id_: str | None) -> set[Choice]:
        """Deletes the turns that descend from a turn, or with None all turns.

        Returns the choices to abort: those of the deleted turns that are still open, and that of the turn itself.
        """
        ancestors = {id_}
        choices = set()
        for name, turn in list(session.turns.items()):
            is_descendant = turn.parent in ancestors
            if turn.live and (is_descendant or name == id_):
                choices.add(turn.live)
            if is_descendant:
                ancestors.add(name)
                self._forget(session.turns.pop(name))
        return choices

    def close(self, tenant: str, id_: str) -> None:
        if session := self._sessions.pop((tenant, id_), None):
            self._num_sessions[tenant] -= 1
            session.expiry.cancel()
            while session.turns:
                _, turn = session.turns.popitem()
                self._forget(turn)

    def close_all(self) -> None:
        for tenant, id_ in list(self._sessions):
            self.close(tenant, id_)

    def _forget(self, turn: SessionTurn) -> None:
        self._num_tokens[turn.tenant] -= turn.num_tokens
        if turn.live:
            del self._live[turn.live]

    def _close_later(self, tenant: str, id_: str, delay_s: float) -> asyncio.TimerHandle:
        """The timer gets an empty context, or it would keep the request that set it."""
        return asyncio.get_running_loop().call_later(delay_s, self.close, tenant, id_, context=contextvars.Context())

    def _make_room_for_tokens(self, tenant: str) -> None:
        if not self._make_room(tenant, self._num_tokens, MAX_TOKENS):
            raise Overloaded(f"Sessions hold over {MAX_TOKENS} tokens; close some")

    def _make_room(self, tenant: str, held: Counter[str], limit: int) -> bool:
        """Closes the oldest sessions of tenants that hold more than this one, and says whether that was enough."""
        while held.total() > limit:
            largest = max(held, key=held.__getitem__)
            if held[largest] <= held[tenant] + 1:
                return False
            self.close(*next(key for key in self._sessions if key[0] == largest))
        return True
