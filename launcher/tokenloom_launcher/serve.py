"""`tokenloom serve`: starts the processes, watches them, and stops them in order."""

import asyncio
import contextlib
import errno
import logging
import signal
import socket
import tempfile
import time
from pathlib import Path

import psutil

from tokenloom_launcher.adapters import settle_adapters
from tokenloom_launcher.download import find_model
from tokenloom_launcher.process import Process
from tokenloom_launcher.settings import Settings
from tokenloom_launcher.shards import keep_shards_running, settle_devices
from tokenloom_proto.errors import StartupError
from tokenloom_router.settings import RouterSettings
from tokenloom_shard.model.config import Foreign, ModelConfig, read_config
from tokenloom_shard.model.quantization import read_quantization
from tokenloom_shard.model.split import split
from tokenloom_text.files import tokenizer_file

log = logging.getLogger(__name__)

MAX_FOLDER_BYTES = 64  # a socket's whole path may have 103 on some systems


def serve(settings: Settings) -> None:
    with _bind(settings.hostname, settings.port) as listener:  # a busy port should not wait for a download
        cache, trusts = settings.huggingface_hub_cache, settings.trust_remote_code
        folder = find_model(settings.model_id, settings.revision, cache, settings.task, trusts)
        config = read_config(folder, settings.task, settings.pooling, settings.model_impl)
        _check_quantized(folder, settings.quantize)
        if isinstance(config, Foreign):
            settings = _settle_fallback(settings, config)
        settings = settle_devices(settle_adapters(settings))
        if isinstance(config, ModelConfig):
            split(config, settings.num_shard or 1)  # refuses too many shards before any starts
        parent = tempfile.gettempdir() if len(tempfile.gettempdir().encode()) <= MAX_FOLDER_BYTES else "/tmp"
        with (
            tempfile.TemporaryDirectory(prefix="tokenloom-", dir=parent) as run_folder,  # only our user can enter
            contextlib.suppress(asyncio.CancelledError),
        ):
            asyncio.run(_supervise(settings, folder, Path(run_folder), listener, _example(config)))


def _check_quantized(folder: Path, asked: str | None) -> None:
    found = (quantization := read_quantization(folder)) and quantization.method
    if asked not in (None, found) and not (asked == "fp8" and found in ("fbgemm_fp8", "compressed-tensors")):
        raise StartupError(
            f"--quantize is {asked}, but the checkpoint is {found or 'not quantised'}; nothing is quantised at load"
        )


def _settle_fallback(settings: Settings, config: Foreign) -> Settings:
    is_split = settings.sharded or (settings.num_shard or 1) > 1
    if is_split or settings.lora_adapters or settings.max_loras:
        lacks = "runs on one shard only" if is_split else "takes no adapters"
        raise StartupError(f"This model {lacks}: transformers runs it, since {config.reason}")
    return settings.model_copy(update={"num_shard": 1, "max_loras": 0})


async def _supervise(settings: Settings, folder: Path, run_folder: Path, listener: socket.socket, example: str) -> None:
    """A signal cancels this task. The first lets open requests finish; the second does not."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)

    async with contextlib.AsyncExitStack() as cleanup:
        if not tokenizer_file(folder).is_file():
            log.info("Converting the tokenizer; this happens once")
            asked = {"folder": folder, "trusts": settings.trust_remote_code}
            converter = Process("tokenizer converter", "tokenloom_shard.convert_tokenizer", run_folder, [], **asked)
            cleanup.push_async_callback(converter.stop)
            await converter.wait_until_ready()

        model = {"model_id": settings.model_id, "folder": folder, "address": f"unix:{run_folder}/shard"}
        shards = asyncio.create_task(keep_shards_running(settings, run_folder, model))
        cleanup.push_async_callback(asyncio.wait, [shards])
        cleanup.callback(shards.cancel)
        url, descriptor = _url(listener), listener.fileno()
        arguments = {"model_id": settings.model_id, "folder": folder, "addresses": [model["address"]]}
        arguments |= {"listener": descriptor, "settings": settings.part(RouterSettings)}
        router = Process("router", "tokenloom_router.main", run_folder, [descriptor], **arguments)
        cleanup.push_async_callback(router.stop, settings.graceful_termination_timeout + 2)
        listener.close()  # or the port would stay open while the router drains

        announcer = asyncio.create_task(_announce(router, url, example))
        cleanup.callback(announcer.cancel)
        try:
            ended, _ = await asyncio.wait([shards, router.ended], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            log.info("Stopping once open requests have finished; Ctrl-C again stops at once")
            raise
        raise StartupError(ended.pop().result())


async def _announce(router: Process, url: str, example: str) -> None:
    await router.ready.wait()
    elapsed_s = time.time() - psutil.Process().create_time()
    print(f"Ready in {elapsed_s:.1f} s at {url}. Try:\n  curl {url}{example}", flush=True)


def _example(config: ModelConfig | Foreign) -> str:
    if not config.recipe:
        path, body = "/generate", '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 2}}'
    elif len(config.recipe.labels) == 1:
        path, body = "/rerank", '{"query": "Where is Paris?", "documents": ["Tea is hot.", "Paris is in France."]}'
    elif config.recipe.task == "token_classify":
        path, body = "/", '{"inputs": "Ada lives in Paris."}'
    else:
        path, body = "/v1/embeddings" if config.recipe.task == "embed" else "/classify", '{"input": "What fine tea!"}'
    return f"{path} -d '{body}'"


def _bind(hostname: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=hostname == "::")
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use on {hostname}; choose another with --port") from None
        raise StartupError(f"Cannot listen on {hostname} port {port}: {error}") from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
