"""What the router knows of one replica's load and cache, and which replica a sequence is best sent to."""

import itertools
import secrets

from cachetools import LRUCache

from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.ticket import PREFIX_BLOCK, Ticket

BATCHES_IN_FLIGHT = 2  # so that the shard never waits for the router to fill a step
CONTEXTS_IN_FLIGHT = 4  # of prompt tokens; many are found in the prefix cache, and cost nothing
MOST_SAVED_BLOCKS = 32  # a block in the cache makes up for one more sequence, up to this many
LEAST_SAVED_SHARE = 1 / 8  # of the prompt; a template that all share should not draw them all to one replica
MAX_SESSIONS = 100_000

_turns = itertools.count(1)


class Lane:
    """It lasts as long as the replica's stream."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.is_prefill = replica.info.role == "prefill"
        self.ids = itertools.count(1 + secrets.randbits(63))  # without gaps, as a stream needs, and no other lane's
        self.sent: dict[int, Ticket] = {}  # until their final output
        self.uncomputed: dict[int, int] = {}  # prompt tokens, until their first output
        self.num_uncomputed = 0
        self.paused: set[int] = set()  # they wait for their reader, or for another server's half, and take no room
        self.releases: list[int] = []
        self.allowances: dict[int, int] = {}
        num_blocks = replica.info.limits.num_pages * replica.info.limits.page_size // PREFIX_BLOCK
        self.prefixes = LRUCache[int, None](max(1, num_blocks))  # a guess at its cache
        self.sessions = LRUCache[str, None](MAX_SESSIONS)
        self.last_turn = 0

    @property
    def has_room(self) -> bool:
        limits = self.replica.info.limits
        max_sent = min(BATCHES_IN_FLIGHT * limits.max_batch_size + len(self.paused), limits.max_stream_sequences)
        max_uncomputed = CONTEXTS_IN_FLIGHT * max(limits.max_total_tokens, limits.max_batch_prefill_tokens)
        return len(self.sent) < max_sent and self.num_uncomputed < max_uncomputed

    def remember(self, ticket: Ticket) -> None:
        self.last_turn = next(_turns)
        self.prefixes.update(dict.fromkeys(reversed(ticket.prefixes)))
        if ticket.route.session:
            self.sessions[ticket.route.session] = None


def best_lane(lanes: list[Lane], ticket: Ticket) -> Lane | None:
    """None if it must wait. A session waits for its own; others weigh the cached prefix against the load."""
    lanes = [lane for lane in lanes if ticket.route.session in lane.sessions][:1] or lanes
    if len(lanes := [lane for lane in lanes if lane.has_room]) < 2:
        return lanes[0] if lanes else None
    found = {lane: sum(1 for _ in itertools.takewhile(lane.prefixes.__contains__, ticket.prefixes)) for lane in lanes}

    def cost(lane: Lane) -> tuple[int, int]:
        missed = max(found.values()) - found[lane]
        missed *= missed > LEAST_SAVED_SHARE * len(ticket.prefixes)
        return min(missed, MOST_SAVED_BLOCKS) + len(lane.sent), lane.last_turn

    return min(lanes, key=cost)
