"""Sends the costliest message for each field to a tiny model's gRPC ports, beside a bystander's HTTP stream.

usage: python -m benchmarks.costliest_grpc [NAME ...]

A name selects the cases whose names contain it. A case passes if it is served or refused as expected, and if no gap in
the stream and no /livez takes over 0.5 s. The memory is what the shard added, and is not judged.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil

from benchmarks.costliest import MAX_PAUSE_S, Seen, bystanding
from benchmarks.costly_messages import Case, all_cases
from benchmarks.costly_requests import CONTEXT, HIDDEN_SIZE
from tests.support.models import SMOL, save_tiny
from tests.support.server import Server
from tokenloom_launcher.downloads.models import find_model
from tokenloom_proto import transport
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub

FLAGS = ("--grpc-port", 0, "--tgi-grpc-port", 0, "--num-threads", 1, "--max-batch-total-tokens", 200_000)
REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
TIMEOUT_S = 600


def send(server: Server, case: Case) -> str:
    """Make the call, and wait for all that it starts. Returns why it was refused, or nothing."""
    options = [*transport.OPTIONS, ("grpc.enable_http_proxy", 0)]
    address, tgi_address = server.grpc_addresses
    request = case.build()
    with grpc.insecure_channel(address, options) as channel, grpc.insecure_channel(tgi_address, options) as tgi_channel:
        messages = ShardStub(channel).Decode(pb.DecodeRequest(), timeout=TIMEOUT_S)
        handle = next(messages).handle
        if hasattr(request, "handle"):
            request.handle = handle
        port = channel if case.method.startswith("/tokenloom.") else tgi_channel
        try:
            list(port.unary_stream(case.method)(request.SerializeToString(), timeout=TIMEOUT_S))
        except grpc.RpcError as error:
            if error.code() not in REFUSALS:
                raise
            return error.details()
        unfinished = len(request.sequences) if isinstance(request, pb.PrefillRequest) else 0
        refusal = ""
        while unfinished:
            finishes = [output.finish for output in next(messages).outputs if output.HasField("finish")]
            unfinished -= len(finishes)
            refusal = refusal or next((finish.message for finish in finishes if finish.message), "")
        return refusal


def measure(server: Server, shard: psutil.Process, case: Case) -> bool:
    """Prints the case's line, and tells whether it passed."""
    with bystanding(server, shard, case) as bystander:
        rss_before = shard.memory_info().rss
        start = time.monotonic()
        refusal = send(server, case)
        wall_s = time.monotonic() - start
        bystander.send("stop")
        seen: Seen = bystander.recv()
    server.wait_until_idle()
    checks = {
        "status": bool(refusal) == case.is_refused,
        "gap": seen.gap_s <= MAX_PAUSE_S,
        "/livez": seen.livez_s <= MAX_PAUSE_S,
    }
    missed = [name for name, is_met in checks.items() if not is_met]
    added_mb = max(0, seen.rss_bytes - rss_before) / 1e6
    verdict = f"MISSED {', '.join(missed)}" if missed else "ok"
    figures = f"{wall_s:6.1f} {seen.gap_s:5.2f} {seen.livez_s:6.2f} {added_mb:5.0f}"
    print(f"{case.name:50} {figures}  {verdict}  {refusal[:70]}", flush=True)
    return not missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names or [""]
    cases = [case for case in all_cases(HIDDEN_SIZE) if any(name in case.name for name in names)]
    if not cases:
        parser.error("no case has such a name")
    with tempfile.TemporaryDirectory() as folder:
        save_tiny(Path(folder), tokenizer_from=find_model(SMOL, None), max_position_embeddings=CONTEXT)
        with Server(folder, *FLAGS) as server:
            [shard] = server.children("tokenloom_shard")
            print(f"{'':50} wall s gap s /livez    MB")
            results = [measure(server, shard, case) for case in cases]
    print(f"{sum(results)} of {len(results)} passed")
    sys.exit(int(not all(results)))


if __name__ == "__main__":
    main()
