"""Children that start in a tenth of the time of real ones: a shard without a model, and a router without HTTP."""

import asyncio
import signal
import socket
import time
from pathlib import Path

from tokenloom_proto.errors import RestartWanted


def main(on_ready, **arguments):
    if "launcher" in arguments:
        on_ready(asyncio.run(make_calls(arguments["launcher"])))
    else:
        be_a_shard(on_ready, **arguments)


def be_a_shard(on_ready, model_id, folder, address, placement, **_):
    """The model's id says how it behaves. Before that, it dies once for each `death-*` file in its folder."""

    def save(*_):
        time.sleep(0.2)
        (Path(folder) / "saved").touch()
        raise SystemExit

    if placement["rank"] == 0 and (death := next(Path(folder).glob("death-*"), None)):
        death.unlink()
        signal.raise_signal(signal.SIGKILL)
    if model_id == "fails":
        raise OSError("its weights are gone")
    if placement["rendezvous"]:
        Path(placement["rendezvous"]).touch()
    with socket.socket(socket.AF_UNIX) as listener:
        if placement["rank"] == 0:
            Path(address.removeprefix("unix:")).unlink(missing_ok=True)
            listener.bind(address.removeprefix("unix:"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN if model_id == "is deaf" else save)
        if model_id != "hangs":
            on_ready()
        if model_id == "is always wrong":
            raise RestartWanted("its answers differ")
        time.sleep(600)


async def make_calls(launcher):
    """Give what became of each kind of call, as `EchoingLauncher` answers them."""
    waiting = asyncio.create_task(launcher.wait_for_failure(0))
    sizes = [2 ** (key % 18) for key in range(60)]  # up to far more than a socket's buffer
    echoes = await asyncio.gather(*(launcher.reserve(key, [key] * size) for key, size in enumerate(sizes)))
    outcomes = {"are_echoes_right": echoes == [[key] * size for key, size in enumerate(sizes)]}
    for key in (0, 1):
        try:
            await launcher.start(key)
        except Exception as error:
            outcomes[f"error {key}"] = f"{type(error).__name__}: {error}"

    waiting.cancel()
    adding = asyncio.create_task(launcher.add({}))
    await asyncio.sleep(0)  # so that the add is sent first
    await launcher.reserve(0, [])  # by now the add is waiting, and has been heard
    adding.cancel()
    await asyncio.wait([waiting, adding])
    outcomes["removed"] = await launcher.wait_for_failure(1)
    return outcomes
