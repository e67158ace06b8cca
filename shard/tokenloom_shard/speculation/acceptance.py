"""How likely a model's guesses are to be accepted."""

from array import array

from tokenloom_shard.speculation.drafts import Drafts

FIRST_HITS = 3.2  # what is assumed of a sequence at first, and after each rest
FIRST_TRIES = 4
MEMORY = 0.9  # what a step's outcome still counts after the next
SHORTEST_REST = 8  # tokens
LONGEST_REST = 512
HIGHEST_COST = 0.5  # of a guess, in steps of the model. A drafter that is asked for gets its chance, however large


class AcceptanceRate:
    """Estimates how often one sequence's drafts are accepted, and rests the drafter while that is too seldom."""

    def __init__(self) -> None:
        self._hits: float = FIRST_HITS
        self._tries: float = FIRST_TRIES
        self._next_rest = SHORTEST_REST
        self._rests_until = 0  # a length of the sequence

    def record(self, drafts: Drafts, came: "array[int]") -> int:
        """Learn from the tokens that came in the drafts' place, and give the number of drafts that were right."""
        num_right = next((index for index, token in enumerate(came) if token != drafts.tokens[index]), len(came))
        num_checked = min(num_right + 1, len(came))
        num_hits = sum(index < num_right for index in drafts.guessed)
        num_tries = sum(index < num_checked for index in drafts.guessed)
        if num_tries:
            self._count(num_hits, num_tries)
        return num_right

    def _count(self, num_hits: int, num_tries: int) -> None:
        self._hits = MEMORY * self._hits + num_hits
        self._tries = MEMORY * self._tries + num_tries
        self._next_rest = max(SHORTEST_REST, self._next_rest - num_hits)

    def num_likely(self, length: int, most: int, least_chance: float) -> int:
        if length < self._rests_until:
            return 0
        chance = self._hits / self._tries
        if chance >= least_chance:
            return sum(chance**count >= least_chance for count in range(1, most + 1))
        is_batch_to_blame = least_chance > FIRST_HITS / FIRST_TRIES
        if not is_batch_to_blame:
            self._rest(length)
        return 0

    def _rest(self, length: int) -> None:
        """Each rest is longer than the last, unless hits come between."""
        self._rests_until = length + self._next_rest
        self._next_rest = min(2 * self._next_rest, LONGEST_REST)
        self._hits = FIRST_HITS
        self._tries = FIRST_TRIES
