"""The ranks that hold one model between them, and what they exchange."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.errors import InvalidRequest, StartupError, TokenloomError
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.hardware.torchrun import TORCHRUN, interface_towards, meet, watch_other_ranks

T = TypeVar("T")
STEP_TIMEOUT = timedelta(minutes=5)  # a rank may be compiling
IDLE_TIMEOUT = timedelta(days=3650)  # followers wait for a plan as long as no request comes
MAX_TEXT_BYTES = 4096
SCATTER_FROM_BYTES = 512 * 2**10
PART_MULTIPLE = 16  # Triton would compile the sum again for a length that is no multiple of this
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed after torch 2.11


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    rendezvous: str = ""  # where the ranks meet: a file that does not exist yet, or TORCHRUN; none for a rank alone
    local_rank: int = 0
    local_size: int = 0  # the ranks on this host; 0 if that is all
    memory_bytes: int | None = None  # the group's share of the host's, if there are other groups

    @property
    def neighbours(self) -> range:
        """The ranks on this host, ours among them. torchrun numbers them in a row."""
        first = self.rank - self.local_rank
        return range(first, first + self.local_size) if self.local_size else range(self.size)


class Group:
    def __init__(self, placement: Placement, device: Device) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.neighbours = placement.neighbours
        self.is_alone = not placement.rendezvous
        if self.is_alone:
            return
        if len(self.neighbours) == self.size:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # or they would listen on the host's network
                os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
        elif not os.environ.get("GLOO_SOCKET_IFNAME"):  # gloo goes by the host's name, which often means loopback
            os.environ["GLOO_SOCKET_IFNAME"] = interface_towards(os.environ["MASTER_ADDR"])
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # its diagnostics would take a fixed port
        # Registering a graph's buffers can hang across hosts, or fault with torch's expandable segments.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        with _contact():
            if placement.rendezvous == TORCHRUN:
                store = meet(self.rank, self.size)
            else:
                store = dist.FileStore(placement.rendezvous, self.size)  # type: ignore[attr-defined]
                store.set_timeout(STEP_TIMEOUT)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=IDLE_TIMEOUT)
            # NCCL refuses two ranks on one card, and then no host can use it.
            has_nccl = all(self.collect(isinstance(device, Gpu) and not device.are_cards_shared))
            self._steps = dist.new_group(backend="nccl" if has_nccl else "gloo", timeout=STEP_TIMEOUT)
            if placement.rendezvous == TORCHRUN:
                watch_other_ranks()
        self._wire = device.torch if has_nccl else torch.device("cpu")
        if isinstance(device, Gpu):
            device.are_cards_shared = not has_nccl

    def check_same(self, facts: Mapping[str, object]) -> None:
        """Ranks that were started one by one may have been told different things."""
        for name, value in facts.items():
            first, *others = self.collect_texts(str(value))
            for rank, other in enumerate(others, 1):
                if other != first:
                    raise StartupError(f"The ranks differ in {name}: {first} on rank 0, {other} on rank {rank}")

    def collect(self, number: int) -> list[int]:
        """Every rank's number. For agreeing outside steps."""
        return list(map(int, self.collect_texts(str(int(number)))))

    def collect_texts(self, text: str) -> list[str]:
        """Every rank's text, cut to MAX_TEXT_BYTES."""
        if self.is_alone:
            return [text]
        data, texts = text.encode()[:MAX_TEXT_BYTES], torch.zeros(self.size, MAX_TEXT_BYTES, dtype=torch.uint8)
        texts[self.rank, : len(data)] = torch.tensor(list(data))
        with _contact():
            dist.all_reduce(texts)
        return [bytes(row).rstrip(b"\0").decode(errors="replace") for row in texts.tolist()]

    def all_or_none(self, work: Callable[[], T], failure: str) -> T:
        """If it fails on any rank, every rank raises `InvalidRequest`."""
        error = ""
        try:
            result = work()
        except Exception as cause:  # whatever went wrong, the other ranks must hear of it
            error = str(cause) or type(cause).__name__
        if errors := [text for text in self.collect_texts(error) if text]:
            raise InvalidRequest(f"{failure} {errors[0]}")
        return result

    def share_plan(self, plan: Tensor) -> None:
        """From rank 0's host memory to the others'."""
        if not self.is_alone:
            with _contact():
                dist.broadcast(plan, 0)

    def share_bytes(self, data: bytes) -> bytes:
        """Give every rank the bytes that rank 0 passes. They travel as plans do, so the wait has no limit."""
        if self.is_alone:
            return data
        length = torch.tensor([len(data)])
        self.share_plan(length)
        received = bytearray(data if self.rank == 0 else int(length))
        if received:
            self.share_plan(torch.frombuffer(received, dtype=torch.uint8))
        return bytes(received)

    def share(self, x: Tensor) -> None:
        """From rank 0's device to the others'."""
        if not self.is_alone:
            with self._on_wire(x) as flat:
                dist.broadcast(flat, 0, self._steps)

    def add_up(self, x: Tensor, add_in_order: Callable[[Tensor, Tensor], None]) -> None:
        """Replace `x` with its sum over the ranks, in rank order. A library's order changes with the message's size.

        `add_in_order` is the kernels' operation of that name.
        """
        if self.is_alone or not x.numel():
            return
        if self.size == 2:  # a + b is b + a
            with self._on_wire(x) as flat:
                dist.all_reduce(flat, group=self._steps)
            return
        whole = x.contiguous()
        flat = whole.view(-1)
        if flat.nbytes < SCATTER_FROM_BYTES:
            add_in_order(self._all_gather(flat, flat.new_empty(self.size * len(flat))).view(self.size, -1), flat)
        else:
            self._add_up_in_parts(flat, add_in_order)
        if whole is not x:
            x.copy_(whole)

    def join_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        """On rank 0, every rank's columns side by side. The others get their own back."""
        if self.is_alone:
            return x
        mine = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous().to(self._wire)
        parts = [torch.empty_like(mine) for _ in widths] if self.rank == 0 else None
        with _contact():
            dist.gather(mine, parts, 0, self._steps)
        return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], 1).to(x.device) if parts else x

    def _add_up_in_parts(self, flat: Tensor, add_in_order: Callable[[Tensor, Tensor], None]) -> None:
        """Each rank adds up one part of everyone's numbers, which gives the same bits for less traffic."""
        missing = -len(flat) % (self.size * PART_MULTIPLE)
        padded = functional.pad(flat, (0, missing)) if missing else flat
        parts = torch.empty_like(padded)
        with self._on_wire(parts) as received:
            dist.all_to_all_single(received, padded.to(self._wire), group=self._steps)
        our_sum = padded.new_empty(len(padded) // self.size)
        add_in_order(parts.view(self.size, -1), our_sum)
        self._all_gather(our_sum, padded)
        if missing:
            flat.copy_(padded[: len(flat)])

    def _all_gather(self, ours: Tensor, gathered: Tensor) -> Tensor:
        with self._on_wire(gathered) as received:
            _ALL_GATHER(received, ours.to(self._wire), self._steps)
        return gathered

    @contextlib.contextmanager
    def _on_wire(self, x: Tensor) -> Iterator[Tensor]:
        """`x`, flat and where the transport can reach it. Changes are written back."""
        staged = x.to(self._wire).contiguous()
        with _contact():
            yield staged.view(-1)
        if staged is not x:
            x.copy_(staged)


@contextlib.contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise TokenloomError(f"An exchange with the other ranks failed: {error}") from None
