"""Starts the router, the shards or both, watches them, and stops them in order."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
import time
from pathlib import Path

import psutil

from tokenloom_launcher.preparation import new_run_folder, prepare
from tokenloom_launcher.processes.layout import lay_out
from tokenloom_launcher.processes.process import Process
from tokenloom_launcher.processes.shard_group import Shards, watch
from tokenloom_launcher.processes.startup_server import StandIn
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError
from tokenloom_proto.ports import open_port
from tokenloom_router.settings import BACKLOG, RouterSettings
from tokenloom_shard.checkpoint.config import FallbackConfig, ModelConfig

log = logging.getLogger(__name__)

EXIT_S = 2  # for a process to end once it has drained
OPEN_FILES = 10_240  # where there is no hard limit; macOS takes no more


def serve(settings: Settings) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # often 1,024, and each connection is a file
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES) if hard < 0 else hard, hard))
    with contextlib.ExitStack() as cleanup:  # a busy port should not wait for a download
        stand_in = None
        if settings.command != "shard":
            stand_in = StandIn(_bind(settings.hostname, settings.port))
            cleanup.callback(stand_in.close)
        settings, folder, config = prepare(settings)
        run_folder = cleanup.enter_context(new_run_folder())
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_supervise(settings, folder, run_folder, stand_in, _example(config)))


async def _supervise(
    settings: Settings, folder: Path, run_folder: Path, stand_in: StandIn | None, example: str
) -> None:
    """A signal cancels this task. The first lets open requests finish; the second does not."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)

    async with contextlib.AsyncExitStack() as cleanup:
        groups: list[Shards] = []
        for replica in lay_out(settings, run_folder) if settings.command != "router" else []:
            groups.append(Shards(replica, folder))
            cleanup.push_async_callback(groups[-1].stop)
        watcher: asyncio.Future[str] = asyncio.create_task(watch(groups)) if groups else asyncio.Future()
        cleanup.callback(watcher.cancel)
        router, hint = None, ""
        if stand_in:
            url, descriptor = _url(stand_in.socket), stand_in.socket.fileno()
            addresses = settings.shards or [group.address for group in groups]
            arguments = {"model_id": settings.model_id, "folder": folder, "addresses": addresses}
            arguments |= {"listener": descriptor, "settings": settings.part(RouterSettings)}
            router = Process("router", "tokenloom_router.main", run_folder, [descriptor], {}, **arguments)
            cleanup.push_async_callback(router.stop)
            handover = asyncio.create_task(_hand_over_port(stand_in, router))
            cleanup.callback(handover.cancel)
            hint = f" at {url}. Try:\n  curl {url}{example}"
            if settings.shards:
                log.info(f"Listening at {url}, and waiting for {', '.join(addresses)}")

        announcer = asyncio.create_task(_announce([router] if router else [group.ranks[0] for group in groups], hint))
        cleanup.callback(announcer.cancel)
        failure = None
        try:
            endings = [watcher, router.ended] if router else [watcher]
            ended, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            failure = ended.pop()
        except asyncio.CancelledError:
            log.info("Stopping once open requests have finished; Ctrl-C again stops at once")
            watcher.cancel()
        deadline = time.monotonic() + settings.graceful_termination_timeout + EXIT_S
        if router:
            await router.stop(deadline - time.monotonic())
        if failure:
            raise StartupError(failure.result())
        if settings.grpc_ports():  # they may have other callers
            await asyncio.gather(*(group.drain(deadline) for group in groups))


async def _hand_over_port(stand_in: StandIn, router: Process) -> None:
    """Answer until the router does. We then close our copy, or the port would outlast the router."""
    await router.accepting.wait()
    stand_in.close()


async def _announce(processes: list[Process], hint: str) -> None:
    for process in processes:
        await process.ready.wait()
    print(f"Ready in {time.time() - psutil.Process().create_time():.1f} s{hint}", flush=True)


def _example(config: ModelConfig | FallbackConfig) -> str:
    if not config.pooling:
        path, body = "/generate", '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 2}}'
    elif len(config.pooling.labels) == 1:
        path, body = "/rerank", '{"query": "Where is Paris?", "documents": ["Tea is hot.", "Paris is in France."]}'
    elif config.pooling.task == "token_classify":
        path, body = "/", '{"inputs": "Ada lives in Paris."}'
    else:
        path, body = (
            "/v1/embeddings" if config.pooling.task == "embed" else "/classify",
            '{"input": "What fine tea!"}',
        )
    return f"{path} -d '{body}'"


def _bind(hostname: str, port: int) -> socket.socket:
    return open_port(hostname, port, "--port", backlog=BACKLOG, is_dual_stack=hostname == "::")


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
