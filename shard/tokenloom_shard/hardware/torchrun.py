"""How ranks that torchrun has started find each other, and notice that one is gone."""

import contextlib
import ipaddress
import logging
import os
import socket
import threading
import time
import uuid
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from tokenloom_proto.errors import StartupError

log = logging.getLogger(__name__)

TORCHRUN = "env://"
MEETING_TIMEOUT = timedelta(hours=2)  # another host may be downloading
MEETING_POLL_S = 0.1
PULSE_S = 1
PULSE_TIMEOUT = timedelta(minutes=1)  # loading holds the GIL for long stretches


def interface_towards(host: str) -> str:
    """Give the network interface by which others that reach `host` can reach us."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # sends nothing
            ours = probe.getsockname()[0]
    except OSError as error:
        raise StartupError(f"Cannot reach {host}, where torchrun has the ranks meet: {error}") from None
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == ours for entry in entries) and not ipaddress.ip_address(ours).is_loopback:
            return name
    raise StartupError(f"{host} is {ours} here, which other hosts cannot reach; set GLOO_SOCKET_IFNAME")


def meet(rank: int, size: int) -> "torch._C._distributed_c10d.Store":
    """Wait for all ranks, and give them an empty part of torchrun's store.

    The store keeps the addresses of earlier starts, and hosts do not agree on how many there were. So rank 0 makes up
    a name, and repeats it until every rank has heard it after arriving.
    """
    log.info(f"Rank {rank} of {size} is waiting for the others at {os.environ.get('MASTER_ADDR')}")
    store, _, _ = next(rendezvous(TORCHRUN, rank, size, timeout=MEETING_TIMEOUT))
    name = _announce_name(store, size) if rank == 0 else _hear_name(store, rank)
    return torch._C._distributed_c10d.PrefixStore(name, store)


def _announce_name(store: "torch._C._distributed_c10d.Store", size: int) -> str:
    name = uuid.uuid4().hex
    deadline = time.monotonic() + MEETING_TIMEOUT.total_seconds()
    while True:
        num_heard = store.add(name, 0)
        missing = size - 1 - num_heard
        if missing <= 0:
            return name
        if time.monotonic() > deadline:
            raise StartupError(f"{missing} of {size} ranks have not come within {MEETING_TIMEOUT}")
        for other in range(1, size):
            store.set(f"tokenloom/{other}", name)
        time.sleep(MEETING_POLL_S)


def _hear_name(store: "torch._C._distributed_c10d.Store", rank: int) -> str:
    store.delete_key(f"tokenloom/{rank}")  # it may hold an earlier start's
    name = store.get(f"tokenloom/{rank}").decode()
    store.add(name, 1)
    return name


def watch_other_ranks() -> None:
    """Start a thread that ends this process once another rank stops answering.

    No launcher sees all the ranks, and an idle group exchanges nothing, so it would look healthy with a host missing.
    """
    group = dist.new_group(backend="gloo", timeout=PULSE_TIMEOUT)

    def pulse() -> None:
        with contextlib.suppress(RuntimeError):
            while True:
                dist.all_reduce(torch.zeros(1), group=group)
                time.sleep(PULSE_S)
        time.sleep(PULSE_S)  # the main thread may have a better reason to give
        log.error("Another rank has ended, or its host does not answer")
        logging.shutdown()
        os._exit(1)

    threading.Thread(target=pulse, daemon=True).start()
