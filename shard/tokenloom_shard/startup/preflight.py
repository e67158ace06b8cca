"""Puts a model through the checks of a start, with only the headers of its weight files.

`main` is a short-lived process that runs before the weights are downloaded. `tokenloom doctor` takes the same steps.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from pydantic import validate_call

from tokenloom_proto.errors import StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.config import ModelConfig, NetworkConfig, read_config
from tokenloom_shard.checkpoint.quantization_config import Quantization
from tokenloom_shard.checkpoint.quantized_tensors import Headers, Load, QuantizedLayer
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece, choose_dtype
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.hardware.ranks import Group, Placement
from tokenloom_shard.kernels.reference import Attention, Kernels
from tokenloom_shard.model.decoder import Decoder
from tokenloom_shard.model.encoder import Encoder
from tokenloom_shard.model.native import attentions_for, cache_specs_for
from tokenloom_shard.model.network import Network
from tokenloom_shard.scheduler.cache_specs import CacheSpec
from tokenloom_shard.scheduler.pages import PAGE_SIZE
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.speculation.compatibility import check_can_speculate, check_vocabulary, draft_config
from tokenloom_shard.startup import sizing
from tokenloom_shard.startup.loading import check_role, keep_out_hub_code, open_device

log = logging.getLogger(__name__)


class Unloaded(Network):
    """Enough of a network to size its cache."""

    def __init__(self, config: NetworkConfig, kernels: Kernels, group: Group, cache_specs: list[CacheSpec]) -> None:
        self.config = config
        self.kernels = kernels
        self.group = group
        self.cache_specs = cache_specs

    def compile(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    prepare = compile


class Alike(Group):
    """Stands in for ranks that all answer as this one does."""

    def collect(self, number: int) -> list[int]:
        return [number] * self.size


class Weightless(Checkpoint):
    """Gives tensors of the right shapes that take no memory."""

    given_dtype = torch.float32

    def read_linear(self, pieces: list[Piece], may_repack: bool = True) -> torch.Tensor:
        shapes = [self.read(*piece).shape for piece in pieces]
        return torch.empty(sum(outputs for outputs, _ in shapes), shapes[0][1], device="meta")

    def _read(self, name: str, part: Sequence[range]) -> torch.Tensor:
        self.unread.discard(name)
        shape = [*map(len, part), *self._headers[name][1][len(part) :]]
        return torch.zeros((), dtype=self.given_dtype).expand(shape)

    def _quantized_layer(self, name: str, quantization: Quantization, shapes: Headers, load: Load) -> QuantizedLayer:
        def load_layout(role: str) -> torch.Tensor:
            """In a hollow file the group of each input reads as 0, which looks reordered. -1 says that it is not."""
            if role == "groups" and not quantization.is_reordered:
                return torch.full(shapes[role][0], -1)
            return load(role)

        return QuantizedLayer(name, quantization, shapes, load_layout)


class Nowhere(Device):
    """Holds tensors that have shapes and no values."""

    def __init__(self) -> None:
        self.torch = torch.device("meta")

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch)


class Trial:
    """What a start would decide for one model."""

    def __init__(self, folder: Path, settings: ShardSettings, placement: Placement, device: Device) -> None:
        self._settings = settings
        self._placement = placement
        self._device = device
        self.config = read_config(folder, settings.task, settings.pooling, settings.model_impl)
        self.checkpoint = Weightless(folder, bits=settings.bits)
        self.dtype = choose_dtype(settings.dtype, self.checkpoint.dtype, device)
        self.checkpoint.given_dtype = self.dtype
        self.group = Alike(placement, device)
        self.weight_bytes = sizing.weight_bytes(self.config, self.checkpoint, self.dtype, placement.size)

    def check_tensors(self, config: ModelConfig) -> None:
        """Build the network from shapes alone, which refuses a tensor that is missing, misshapen or left over."""
        nowhere = Nowhere()
        network_class = Encoder if config.is_encoder else Decoder
        context = sizing.context_length(config, self._settings)
        network_class(config, self.checkpoint, Kernels(self.dtype, nowhere), Alike(Placement(), nowhere), context)

    def attentions(self, config: ModelConfig, rank: int) -> list[Attention]:
        group = Alike(Placement(rank, self.group.size), self._device)
        return attentions_for(config, group, self._device, PAGE_SIZE)

    def networks(self, config: ModelConfig, kernels: Kernels) -> list[Network]:
        """Give one for each rank on this host."""
        layers = [self.attentions(config, rank) for rank in self._placement.neighbours]
        context = sizing.context_length(config, self._settings)
        return [Unloaded(config, kernels, self.group, cache_specs_for(config, own, kernels, context)) for own in layers]

    def fit_cache(self, networks: list[Network], spare_bytes: int) -> tuple[pb.Limits, int]:
        """Give the limits, and the pages that there is room for."""
        settings = self._settings
        network = networks[0]
        check_role(network, settings)
        if settings.most_drafts:
            check_can_speculate(network)
            if settings.draft_model:
                draft = Path(settings.draft_model)
                check_vocabulary(draft, draft_config(draft), self.checkpoint.folder, network.config)
        page_bytes = [each.page_bytes for each in networks]
        room = spare_bytes // sum(page_bytes)
        if isinstance(self._device, Gpu):  # a start measures its largest step, which takes weights; count as on a CPU
            usable_bytes = self._device.spare_bytes(settings.cuda_memory_fraction)
            room = max(0, usable_bytes - max(self.weight_bytes) - sizing.WORKING_BYTES) // max(page_bytes)
            useful_tokens = settings.max_batch_size * sizing.context_length(network.config, settings)
            tokens = max(min(room * PAGE_SIZE, useful_tokens), settings.max_total_tokens or 0)
            settings = settings.model_copy(update={"max_batch_total_tokens": settings.max_batch_total_tokens or tokens})
            network.kernels.device = Device()
        return sizing.choose_limits(network, settings, room * len(networks) * network.page_bytes), room


@validate_call
def main(folder: Path, settings: ShardSettings, placement: Placement, on_ready: Callable[[], None]) -> None:
    logging.getLogger("tokenloom_shard").setLevel(logging.ERROR)  # the start itself will warn
    keep_out_hub_code(settings)
    try:
        _check(folder, settings, placement)
    except StartupError:
        raise
    except Exception as error:  # what fails on tensors without values may well work on real ones
        log.error(f"The check could not be finished, so the download goes ahead: {error!r}")
    on_ready()


def _check(folder: Path, settings: ShardSettings, placement: Placement) -> None:
    device = open_device(settings, placement)
    trial = Trial(folder, settings, placement, device)
    if not isinstance(trial.config, ModelConfig):
        from tokenloom_shard.startup.fallback import read_outline  # transformers takes seconds to import

        sizing.context_length(read_outline(folder, settings.trust_remote_code), settings)
    spare_bytes = sizing.check_weights_fit(trial.weight_bytes, placement, device)
    if isinstance(trial.config, ModelConfig):
        trial.check_tensors(trial.config)
        trial.fit_cache(trial.networks(trial.config, Kernels(trial.dtype, device)), spare_bytes)
