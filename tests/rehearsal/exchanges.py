"""Takes the place of `torch.distributed`, for a group of which one rank runs at a time.

Rank 0 runs first, and leaves a transcript. Another rank then gets its plans from that, and must make the same exchanges
in the same order, since any difference would hang a real group.
"""

from collections import deque
from types import SimpleNamespace

from tests.rehearsal.rules import Fault

NCCL = "nccl"  # stands for the group that steps use


class TranscriptEnded(BaseException):
    pass


class Exchanges:
    def __init__(self, launches, transcript=None):
        self.is_first = transcript is None
        self.transcript = deque(transcript or [])
        self._launches = launches

    def FileStore(self, path, size):
        return SimpleNamespace(set_timeout=lambda timeout: None)

    def init_process_group(self, backend, **options):
        pass

    def new_group(self, backend, timeout):
        return backend

    def all_reduce(self, tensor, group=None):
        """On the host, these are the ranks' texts. Every rank says what this one does, except for rank 0."""
        if not group:
            tensor[:] = tensor.sum(0)
        self._exchange("all_reduce", tensor[0] if not group else tensor, group)

    def broadcast(self, tensor, source, group=None):
        self._exchange("broadcast", tensor, group)

    def gather(self, tensor, parts, target, group):
        self._exchange("gather", tensor, group)

    def all_gather(self, gathered, tensor, group):
        self._exchange("all_gather", tensor, group)

    def all_to_all_single(self, received, tensor, group):
        self._exchange("all_to_all", tensor, group)

    def _exchange(self, name, tensor, group):
        """A tensor on the host gets rank 0's values."""
        if tensor.is_meta != (group == NCCL) or not tensor.is_contiguous():
            raise Fault(f"{name} over {group or 'gloo'} mixes devices, or is given a tensor that is not contiguous")
        self._launches.count(name)
        call = (name, group, tensor.shape, tensor.dtype)
        if self.is_first:
            self.transcript.append((call, None if group else tensor.clone()))
            return
        if not self.transcript:
            raise TranscriptEnded
        expected, values = self.transcript.popleft()
        if call != expected:
            raise Fault(f"The group would hang: rank 0 calls {expected}, and this rank {call}")
        if not group:
            tensor.copy_(values)
