"""All that differs between a CPU and a GPU outside the kernels: memory, copies, and graphs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard import machine
from tokenloom_shard.arena import Arena

CUDA_SLACK_BYTES = 512 * 2**20  # for fragmentation, and for kernels that are loaded later


class Device:
    """The CPU."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self._arena = Arena()

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """For what lives as long as the process."""
        return self._arena.take(shape, dtype)

    def scratch(self) -> "Device":
        """The same device, for allocations that are to be freed. A CPU's arena is freed only as a whole."""
        return Device()

    def free_bytes(self) -> int:
        return machine.free_bytes()

    def upload(self, tensor: Tensor) -> Tensor:
        """Does not wait for the device. The source may be overwritten at once."""
        return tensor

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Start copying to the host. The function returned waits for these copies, and for no later work."""
        return lambda: tensors

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Something that does what `function` does, on the same memory. Its result lasts until the next call of any."""
        return function


class Gpu(Device):
    def __init__(self, rank: int, num_ranks: int) -> None:
        """Both count only the ranks on this host."""
        if not torch.cuda.is_available():
            raise StartupError(f"torch {torch.__version__} cannot use a GPU here; serve with --device cpu, or fix that")
        count = torch.cuda.device_count()
        self.torch = torch.device("cuda", rank % count)
        self.num_sharers = len(range(rank % count, num_ranks, count))  # ranks on this card
        self.are_cards_shared = num_ranks > count
        torch.cuda.set_device(self.torch)
        self.forget_graphs()

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device=self.torch)

    def scratch(self) -> Device:
        return self

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] // self.num_sharers

    def spare_bytes(self, fraction: float) -> int:
        """What may still be taken. Torch keeps what a step has freed, so the largest step so far counts as in use."""
        torch.cuda.synchronize()
        allowed = int(fraction * torch.cuda.mem_get_info()[1]) // self.num_sharers - torch.cuda.memory_reserved()
        return max(0, min(allowed, self.free_bytes()) - CUDA_SLACK_BYTES)

    def forget_graphs(self) -> None:
        """Call once all earlier graphs are gone. Returns their memory, and all else that torch has kept."""
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.torch, non_blocking=True)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        copies, done = [tensor.to("cpu", non_blocking=True) for tensor in tensors], torch.cuda.Event()
        done.record()

        def wait() -> list[Tensor]:
            done.synchronize()
            return copies

        return wait

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.are_cards_shared:  # their exchanges go through the host, which a graph cannot hold
            return function
        function()  # compiles kernels and connects ranks, neither of which may happen during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):  # NCCL has a polling thread
            result = function()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
