"""Whether a direct gRPC caller is served beside another's flood, and whether two that flood get equal tokens.

usage: python -m benchmarks.direct_callers
"""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc

from benchmarks.fairness import CAPACITY, LONG_REPLY, MAX_DIFFERENCE, MAX_NEWCOMER_S
from benchmarks.streaming import save_model
from benchmarks.traffic import Report
from tests.support.server import SHARD, Server, wait_for
from tokenloom_proto.client import Client
from tokenloom_proto.transport import OWN_CONNECTION
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub

SETTLE_S = 2  # at the start of the floods, which is not counted
COUNTED_S = 4
TIMEOUT_S = 20  # far past the target, so that a miss has a figure too


def long_sequence(id_: int = 0) -> pb.Sequence:
    return pb.Sequence(id=id_, prompt_ids=[5], stopping=pb.Stopping(max_new_tokens=LONG_REPLY, ignore_eos=True))


def num_sequences(client: Client) -> int:
    load = client.info().load
    return load.running_sequences + load.waiting_sequences


@contextlib.contextmanager
def connection(address: str) -> Iterator[ShardStub]:
    """Its calls end with it."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), OWN_CONNECTION]) as channel:
        yield ShardStub(channel)


def open_calls(stub: ShardStub, count: int) -> list[object]:
    return [stub.Generate(pb.GenerateRequest(sequence=long_sequence())) for _ in range(count)]


def open_stream(stub: ShardStub, count: int) -> Iterator[pb.DecodeResponse]:
    call = stub.Decode(pb.DecodeRequest())
    handle = next(call).handle
    sequences = [long_sequence(id_) for id_ in range(count)]
    stub.Prefill(pb.PrefillRequest(handle=handle, sequences=sequences))
    return call


def time_newcomer(client: Client, name: str, report: Report) -> None:
    request = pb.GenerateRequest(sequence=pb.Sequence(prompt_ids=[7], stopping=pb.Stopping(ignore_eos=True)))
    start = time.perf_counter()
    try:
        list(client.generate(request, max_new_tokens=8, timeout_s=TIMEOUT_S))
    except grpc.RpcError as error:
        report.add(name, error.code().name, False)
        return
    seconds = time.perf_counter() - start
    report.add(name, f"{seconds:.2f} s", seconds < MAX_NEWCOMER_S)


def newcomers(address: str, client: Client, report: Report) -> None:
    floods: dict[str, tuple[int, Callable[[ShardStub], object]]] = {
        "200 unread Generate calls": (200, lambda stub: open_calls(stub, 200)),
        "200 unread Decode calls": (200, lambda stub: [open_stream(stub, 1) for _ in range(200)]),
        "a caller that has every place": (CAPACITY, lambda stub: open_stream(stub, CAPACITY)),
    }
    for name, (count, start) in floods.items():
        with connection(address) as flood:
            calls = start(flood)  # noqa: F841  # a call that nothing refers to is cancelled
            wait_for(lambda count=count: num_sequences(client) == count)
            time_newcomer(client, f"Beside {name}", report)
        wait_for(lambda: not num_sequences(client))
    with connection(address) as flood:
        burst = open_calls(flood, 200)
        time_newcomer(client, f"Right behind a burst of {len(burst)} Generate calls", report)
    wait_for(lambda: not num_sequences(client))


def two_floods(address: str, client: Client, report: Report) -> None:
    """One has five times the sequences, in many calls. Its tokens are those that the other did not get."""
    with connection(address) as many, connection(address) as few:
        calls = [open_stream(many, 20) for _ in range(25)]
        messages = open_stream(few, 100)
        counted_from = time.monotonic() + SETTLE_S
        while time.monotonic() < counted_from:
            next(messages)
        before = client.info().load.computed_tokens
        of_few = 0
        while time.monotonic() < counted_from + COUNTED_S:
            of_few += sum(len(output.tokens) for output in next(messages).outputs)
        of_many = client.info().load.computed_tokens - before - of_few
    difference = 1 - min(of_few, of_many) / max(of_few, of_many)
    figure = f"{of_many:,} and {of_few:,} tokens, {difference:.1%} apart"
    report.add(f"Two callers, one with {len(calls)} calls", figure, difference <= MAX_DIFFERENCE)


def main() -> None:
    report = Report()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(save_model(Path(folder)), "--num-threads", 1, command=SHARD) as server,
    ):
        address = server.grpc_addresses[0]
        with Client(address) as client:
            newcomers(address, client, report)
            two_floods(address, client, report)
    report.exit()


if __name__ == "__main__":
    main()
