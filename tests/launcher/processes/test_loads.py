"""A model's stays in memory, and the router's calls, with real processes that stand in for shards and the router."""

import asyncio
import contextlib
import gc
import os
import random
from pathlib import Path

import psutil
import pytest

from tokenloom_launcher.preparation import new_run_folder
from tokenloom_launcher.processes import shard_group
from tokenloom_launcher.processes.layout import lay_out
from tokenloom_launcher.processes.load import Load
from tokenloom_launcher.processes.process import ChildProcess, run_job
from tokenloom_launcher.settings import Settings
from tokenloom_proto.errors import StartupError, Unavailable
from tokenloom_router.listing import Listing
from tokenloom_router.settings import RouterSettings

STAND_IN = "tests.launcher.processes.stand_in"
CYCLES = int(os.environ.get("LOAD_CYCLES", "12"))


@pytest.fixture
def run_folder(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    monkeypatch.setattr(shard_group, "SHARD_MODULE", STAND_IN)
    with new_run_folder() as folder:
        yield folder


def run(work):
    return asyncio.run(asyncio.wait_for(work, 60 + CYCLES))


def stand_ins(others=()):
    """Our children that are not among `others`, with any zombies."""
    return [child for child in psutil.Process().children() if child not in others]


def start_load(run_folder, folder, behaviour="serves", timeout_s=60, is_sole=False, **flags):
    async def claim_memory():
        return lay_out(Settings(model_id=behaviour, device="cpu", **flags), run_folder)

    return Load(folder, claim_memory, on_gone=lambda: None, timeout_s=timeout_s, is_sole=is_sole)


async def stop(load):
    load.begin_stop()
    await load.gone.wait()


def test_a_stop_at_any_moment_leaves_nothing(run_folder, tmp_path):
    async def cycle(moment):
        load = start_load(run_folder, tmp_path, num_shard=rng.choice([1, 2]))
        if moment == "starting":
            await asyncio.sleep(rng.uniform(0, 0.1))
        elif moment != "at once":
            await load.ready.wait()
        if moment == "restarting":
            stand_ins(others)[0].kill()
            await asyncio.sleep(rng.uniform(0, 0.7))
        await stop(load)

    async def cycles():
        gc.collect()
        num_files = psutil.Process().num_fds()
        for index in range(CYCLES):
            await cycle(["at once", "starting", "serving", "restarting"][index % 4])
            assert (stand_ins(others), list(run_folder.iterdir())) == ([], [])
        await asyncio.sleep(0)  # cancelled tasks end at the loop's next turn
        assert len(asyncio.all_tasks()) <= 2  # this one, and its time limit
        assert psutil.Process().num_fds() <= num_files

    rng = random.Random(0)
    others = stand_ins()
    run(cycles())


@pytest.mark.parametrize(
    ("behaviour", "timeout_s", "cause"), [("fails", 60, "its weights are gone"), ("hangs", 1, "raise --load-timeout")]
)
def test_a_load_that_fails_gives_its_cause(run_folder, tmp_path, behaviour, timeout_s, cause):
    async def fail():
        load = start_load(run_folder, tmp_path, behaviour, timeout_s, num_shard=2)
        assert cause in await load.failure
        await stop(load)
        assert (stand_ins(others), load.ready.is_set()) == ([], False)

    others = stand_ins()
    run(fail())


@pytest.mark.parametrize(
    ("deaths", "options", "cause", "retries"),
    [
        (2, {"num_shard": 2}, None, 2),
        (3, {}, "was killed", 2),
        (1, {"behaviour": "fails"}, "its weights are gone", 1),
        (1, {"max_restarts": 0}, "was killed", 0),
        (1, {"is_sole": True}, "was killed", 0),
    ],
)
def test_a_load_that_is_killed_is_tried_again(
    run_folder, tmp_path, monkeypatch, caplog, deaths, options, cause, retries
):
    async def load_and_stop():
        load = start_load(run_folder, tmp_path, **options)
        if cause:
            assert cause in await load.failure
        else:
            await load.ready.wait()
        await stop(load)

    monkeypatch.setattr(shard_group, "FIRST_BACK_OFF_S", 0)
    for index in range(deaths):
        (tmp_path / f"death-{index}").touch()
    run(load_and_stop())
    assert caplog.text.count("Restart") == retries


def test_restarts_for_wrong_answers_are_no_crashes_but_do_not_go_on_for_ever(run_folder, tmp_path, monkeypatch, caplog):
    async def given_up():
        load = start_load(run_folder, tmp_path, "is always wrong", max_restarts=0)
        assert "3 restarts within an hour" in await load.failure
        await stop(load)

    async def forgiven():
        load = start_load(run_folder, tmp_path, "is always wrong", max_restarts=0)
        while caplog.text.count("Restarting it now") < 3 + 4:
            assert not load.failure.done()
            await asyncio.sleep(0.02)
        await stop(load)

    run(given_up())
    assert caplog.text.count("told to restart: its answers differ. Restarting it now") == 3
    monkeypatch.setattr(shard_group, "WANTED_RESTARTS_WINDOW_S", 0)
    run(forgiven())


def test_a_job_that_hangs_is_killed(run_folder, tmp_path):
    placement = {"rank": 1, "rendezvous": ""}
    arguments = {"model_id": "hangs", "folder": tmp_path, "address": "", "placement": placement}
    others = stand_ins()
    with pytest.raises(StartupError, match="The sizing has taken more than 1 s"):
        run(run_job("sizing", STAND_IN, run_folder, arguments, timeout_s=1))
    assert stand_ins(others) == []


def test_ranks_that_have_started_go_if_the_system_refuses_the_next(run_folder, tmp_path, monkeypatch):
    def refuse_second(*arguments, **options):
        if started:
            raise OSError("Too many open files")
        started.append(ChildProcess(*arguments, **options))
        return started[0]

    async def fail():
        load = start_load(run_folder, tmp_path, num_shard=2)
        assert await load.failure == "Too many open files"
        assert "was killed" in await started[0].ended

    started = []
    monkeypatch.setattr(shard_group, "ChildProcess", refuse_second)
    run(fail())


@pytest.mark.parametrize(("behaviour", "limit_s", "is_saved"), [("serves", 60, True), ("is deaf", 0.1, False)])
def test_a_stop_gives_a_cache_on_disk_a_bounded_time(run_folder, tmp_path, monkeypatch, behaviour, limit_s, is_saved):
    async def load_and_stop():
        load = start_load(run_folder, tmp_path, behaviour, prefix_cache_dir=tmp_path)
        await load.ready.wait()
        await stop(load)

    monkeypatch.setattr(shard_group, "SAVE_PREFIXES_S", limit_s)
    run(load_and_stop())
    assert (tmp_path / "saved").exists() == is_saved


class EchoingLauncher:
    def __init__(self):
        self.cancelled_waits = 0
        self._removed = asyncio.Future()

    async def reserve(self, key, unloadable):
        return unloadable

    async def start(self, key):
        raise [Unavailable("no weights"), KeyError("a bug")][key]

    async def wait_for_failure(self, key):
        if key:
            return await self._removed
        try:
            await asyncio.Future()
        finally:
            self.cancelled_waits += 1

    async def add(self, entry):
        """It ends just as it is cancelled, too late to be stopped."""
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        return Listing(key=7, model_id="late", folder="/", addresses=[], settings=RouterSettings())

    async def remove(self, key):
        self._removed.set_result(f"{key}, after {self.cancelled_waits} cancelled wait")


def test_the_routers_calls(run_folder):
    async def answer():
        router = ChildProcess("router", STAND_IN, run_folder, None)
        router.begin({"listener": 0}, EchoingLauncher())
        await router.wait_until_ready()
        await router.stop()
        return router.result

    assert run(answer()) == {
        "are_echoes_right": True,
        "error 0": "Unavailable: no weights",
        "error 1": "TokenloomError: KeyError: 'a bug'",
        "removed": "7, after 1 cancelled wait",
    }
