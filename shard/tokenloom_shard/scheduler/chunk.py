"""A step as plain data: the chunks that go to the runner, and the results that come back."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.page_table import PageTable
from tokenloom_shard.scheduler.transcript import Transcript

NO_TOKENS = array("i")
NO_POSITIONS = range(0)


@dataclass(eq=False, slots=True)
class StateMove:
    """What a chunk does to its sequence's recurrent state: it takes it from `start` to `end`.

    Each list of frames has a state's, and then those of the saved inputs. If the two differ, the source stays as it is.
    """

    source: "array[int]"
    target: "array[int]"
    start: int  # at most the chunk's start
    end: int  # at most the chunk's end


@dataclass(eq=False, slots=True)
class Chunk:
    """One sequence's part in a step: compute the tokens from `start` to `end`, and give back what is asked for.

    `end` may lie past the transcript. The tokens there are `drafts`, or else the one that the last step drew, which
    only the device knows yet.
    """

    transcript: Transcript
    page_tables: list[PageTable]  # one for each cache group
    start: int
    end: int
    num_draws: int = 0  # a token is drawn after each of this many last positions
    scored: range = NO_POSITIONS  # the prompt tokens whose logprobs it yields
    hidden: range = NO_POSITIONS  # the tokens whose hidden states it yields
    drafts: "array[int]" = field(default_factory=lambda: NO_TOKENS)
    adapter_serial: int = 0  # 0 stands for the base model
    state: StateMove | None = None  # if the model has recurrent layers
    is_void: bool = False  # since it was planned, its sequence has ended, been preempted or been set back

    @property
    def num_tokens(self) -> int:
        return self.end - self.start


@dataclass(slots=True)
class ChunkResult:
    """What the model made of a chunk."""

    tokens: list[pb.Token] = field(default_factory=list)  # one for each draw, up to the first that failed
    prompt_tokens: list[pb.Token] = field(default_factory=list)
    hidden_states: bytes = b""
    pooled: bytes = b""
    failure: pb.Finish | None = None  # why the sequence cannot go on
    is_late: bool = False  # nothing was drawn, since its grammar's mask was not ready; the chunk must be repeated


PendingResults = Callable[[], list[ChunkResult]]  # waits for the device, and gives a result for each chunk
