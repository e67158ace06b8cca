"""The promises of `make gpu-check` and `make gpu-wheels`. None of these tests uses a GPU."""

import json
import os
import subprocess
import sys
import time
from importlib.metadata import Distribution

import psutil
import pytest

from tests.gpu import wheels

RUN_STAGES = """
import json, pathlib, sys
from tests.gpu.runner import Results, run_stages
commands, path, limit_s = json.loads(sys.argv[1])
sys.exit(not run_stages(commands, Results(pathlib.Path(path)), limit_s, grace_s=1))
"""
# Like a server's shard, the child has a session of its own. Neither heeds an interrupt.
STUBBORN = """
import os, signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "60"], start_new_session=True)
print("pids", os.getpid(), child.pid, flush=True)
time.sleep(60)
"""


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results.txt"


def start(results, limit_s=30, **scripts):
    commands = {name: [sys.executable, "-c", script] for name, script in scripts.items()}
    arguments = json.dumps([commands, str(results), limit_s])
    return subprocess.Popen([sys.executable, "-c", RUN_STAGES, arguments], stdout=subprocess.DEVNULL)


def wait_for_line(results, start):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        for line in results.read_text().splitlines() if results.exists() else []:
            if line.startswith(start):
                return line
        time.sleep(0.02)
    pytest.fail(f"no line starts with {start}")


def stubborn_pids(results):
    return [int(pid) for pid in wait_for_line(results, "pids ").split()[1:]]


def test_a_failed_stage_sets_the_status_and_does_not_skip_the_next(results):
    assert start(results, first="raise SystemExit(3)", second="print(6 * 7)").wait() == 1
    text = results.read_text()
    assert "first: FAILED with status 3" in text
    assert "\n42\n" in text
    assert "second: passed" in text


def test_results_come_while_a_stage_runs_and_are_added_to_earlier_ones(results, tmp_path):
    results.write_text("earlier\n")
    go_on = tmp_path / "go on"
    script = f"import os, time\nprint('so far', flush=True)\nwhile not os.path.exists('{go_on}'): time.sleep(0.02)"
    runner = start(results, waiting=script)
    wait_for_line(results, "so far")
    assert runner.poll() is None
    go_on.touch()
    assert runner.wait() == 0
    assert results.read_text().startswith("earlier\n")


def test_a_hung_stage_is_interrupted_and_then_killed_with_all_that_it_started(results):
    runner = start(results, 2, polite="import time; time.sleep(60)", stubborn=STUBBORN, last="pass")
    assert runner.wait(30) == 1
    text = results.read_text()
    assert "KeyboardInterrupt" in text
    assert "polite: TIMED OUT" in text
    assert "stubborn: TIMED OUT" in text
    assert "last: passed" in text
    assert not any(map(psutil.pid_exists, stubborn_pids(results)))


def test_a_runner_that_is_stopped_leaves_nothing(results):
    runner = start(results, stubborn=STUBBORN)
    pids = stubborn_pids(results)
    runner.terminate()
    assert runner.wait(30) != 0
    assert not any(map(psutil.pid_exists, pids))


def test_without_a_gpu_no_stage_starts_unless_the_interpreter_is_asked_for(results):
    command = [sys.executable, "-m", "tests.gpu.stages", "--results", results]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    assert subprocess.run(command, env=variables, stdout=subprocess.DEVNULL).returncode == 1
    assert results.read_text().splitlines()[-1].startswith("torch sees no GPU")


def test_a_dependency_is_packed_unless_the_host_is_known_to_have_it():
    requirements = ["torch>=2.11,<3", "huggingface_hub>=1.1", "grpcio-reflection>=1.66", "brand-new"]
    assert wheels.missing_on_the_host(requirements) == ["grpcio-reflection>=1.66", "brand-new"]


def test_our_own_wheel_installs_the_version_and_the_command(tmp_path):
    project = wheels.read_project()
    wheels.write_metadata_wheel(project, tmp_path)
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site]
    subprocess.run([*pip, *tmp_path.glob("*.whl")], check=True)
    (installed,) = Distribution.discover(path=[str(site)])
    assert (installed.name, installed.version) == ("tokenloom", project["version"])
    assert "from tokenloom_launcher.cli import main" in (site / "bin/tokenloom").read_text()


def test_too_large_a_folder_of_wheels_is_refused(tmp_path):
    with (tmp_path / "large.whl").open("wb") as file:
        file.truncate(wheels.MOST_BYTES)
    with pytest.raises(SystemExit, match="over the limit of 50 MB"):
        wheels.check_size(tmp_path)
