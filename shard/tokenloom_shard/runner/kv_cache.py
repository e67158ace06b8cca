"""The memory of one rank's KV cache. The scheduler's cache manager says who may use which frame."""

import torch

from tokenloom_proto.errors import InvalidRequest
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.model.network import Network
from tokenloom_shard.scheduler.cache_layout import lay_out_cache


class KvCache:
    """Owns the tensors, each of which has a row for every frame, and gives each layer its view of them.

    A frame may hold anything until it is written, and on a CPU it takes no memory until then.
    """

    def __init__(self, network: Network, num_pages: int) -> None:
        self.layout = lay_out_cache(network.cache_specs)
        self._group = network.group
        self._device = network.kernels.device
        num_frames = num_pages * self.layout.frames_for_all_layers
        self.tensors = [
            self._device.allocate((num_frames, *shape), network.kernels.dtype) for shape in self.layout.tensor_shapes
        ]
        self.layers = [
            LayerCache(self.tensors[tensor], group, self.layout.groups[group].frames_per_page, frame_offset)
            for group, frame_offset, tensor in self.layout.layers
        ]
        self.frame_bytes = sum(tensor.nbytes for tensor in self.tensors) // num_frames

    def read(self, frames: list[int]) -> bytes:
        """Every rank calls this. Rank 0 gets the frames of all: by rank, then by tensor, then by frame."""
        ours = torch.cat([tensor[frames].view(1, -1).view(torch.uint8) for tensor in self.tensors], 1)
        everyones = self._group.gather_columns(ours, self._group.all_gather_ints(ours.numel()))
        return b"" if self._group.rank else everyones.cpu().numpy().tobytes()

    def write(self, frames: list[int], data: bytes) -> None:
        """Every rank calls this. Only rank 0 has the data, which is as `read` gives it."""
        bytes_by_rank = self._group.all_gather_ints(len(frames) * self.frame_bytes)
        num_expected = sum(bytes_by_rank)
        num_given = self._group.all_gather_ints(len(data))[0]
        if num_given != num_expected:
            raise InvalidRequest(f"{num_given} bytes came for pages of {num_expected}")
        on_host = bytearray(data) if self._group.rank == 0 else bytearray(num_expected)
        everyones = torch.frombuffer(on_host, dtype=torch.uint8).to(self._device.torch)
        self._group.broadcast(everyones)
        ours = everyones.split(bytes_by_rank)[self._group.rank]
        parts = ours.split([len(frames) * tensor[0].nbytes for tensor in self.tensors])
        for tensor, part in zip(self.tensors, parts, strict=True):
            tensor[frames] = part.view(tensor.dtype).view(len(frames), *tensor.shape[1:])

    def clear(self, frames: list[int]) -> None:
        rows = self._device.upload(torch.tensor(frames))
        for tensor in self.tensors:
            tensor.index_fill_(0, rows, 0)
