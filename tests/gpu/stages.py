"""The stages of `make gpu-check`. Each stands alone and ends within 8 minutes. None needs a network.

With TRITON_INTERPRET=1 they run on the CPU, on small shapes. That tries the stages, and says nothing about a GPU.
This file and the runner use only the standard library, since they run before the wheels are installed.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.gpu.runner import Results, run_stages
from tests.support.interpreter import interpreter_variables

ROOT = Path(__file__).parents[2]
SOURCES = [ROOT / name for name in ("proto", "text", "router", "shard", "launcher")]
SITE = ROOT / "build/gpu-site"
MOST_WORKERS = 8  # each takes about a gigabyte of the card
STACKS_AFTER_S = 300  # a test that takes longer prints every thread's stack, and goes on

DESCRIBE_MACHINE = """
import platform, sys, torch
from importlib.metadata import version
print("Python", platform.python_version(), end="")
for name in ("tokenloom", "torch", "triton", "transformers"):
    print(",", name, version(name), end="")
print("\\nGPUs:", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none")
"""


def stage_commands(is_interpreted):
    """Give each stage's command, the most important first."""
    # tests/conftest.py would force the CPU, and imports clients that a GPU host lacks.
    pytest = [sys.executable, "-m", "pytest", "--confcutdir", "tests/gpu", "--verbose"]
    pytest += ["-o", f"faulthandler_timeout={STACKS_AFTER_S}"]
    gpu_path = [*pytest, *_parallel_flags(), "--durations", "10", "tests/gpu/test_gpu_path.py"]
    benchmark = [sys.executable, "-m", "benchmarks.shard", "--device", "cpu" if is_interpreted else "cuda"]
    dense, mixture = ("tiny", "tiny-mixture") if is_interpreted else ("8B", "30B-A3B")
    return {
        "smoke": [*pytest, "--capture", "no", "tests/gpu/test_smoke.py"],
        "benchmark": [*benchmark, "--shapes", dense, "--parts", "shard,matmul"],
        "tests": [*gpu_path, "-k", "not each_family"],
        "families": [*gpu_path, "-k", "each_family"],
        "baseline": [*benchmark, "--shapes", dense, "--parts", "baseline"],
        "mixture": [*benchmark, "--shapes", mixture, "--parts", "shard"],
    }


def _parallel_flags():
    """The tests spend their time compiling hundreds of kernels, which Triton does on one core."""
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) // 2)
    if workers < 2 or not importlib.util.find_spec("xdist"):
        return []
    return ["--numprocesses", str(workers), "--dist", "worksteal"]


def install(wheels):
    """Install the wheels into a folder of our own, which then comes before this Python's packages."""
    shutil.rmtree(SITE, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", SITE]
    command += ["--no-compile", "--no-cache-dir", "--disable-pip-version-check", *wheels]
    _prepend("PYTHONPATH", [SITE])
    _prepend("PATH", [SITE / "bin"])
    return _run_briefly(command)


def _prepend(variable, folders):
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _run_briefly(command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)


def set_up(wheel_folder, is_interpreted, results):
    """Prepare the environment that the stages inherit, and record what they run on. Give any reason not to start."""
    wheels = sorted(wheel_folder.glob("*.whl")) if wheel_folder else []
    if wheels:
        installing = install(wheels)
        if installing.returncode:
            return f"{installing.stdout}The wheels in {wheel_folder} could not be installed."
        results.say(f"Installed {len(wheels)} wheels from {wheel_folder}")
    _prepend("PYTHONPATH", SOURCES)
    os.environ["PYTHONUNBUFFERED"] = "1"
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # threads that spin would starve the other workers
    if is_interpreted:
        os.environ |= interpreter_variables() | {"CUDA_VISIBLE_DEVICES": ""}

    machine = _run_briefly([sys.executable, "-c", DESCRIBE_MACHINE])
    results.say(machine.stdout.rstrip())
    if machine.returncode:
        return "A package is missing. Install tokenloom, or bring the folder that `make gpu-wheels` packs."
    if is_interpreted:
        results.say("NO GPU IS USED: this is a trial of the stages on the CPU, with Triton's interpreter.")
    elif "GPUs: none" in machine.stdout:
        return "torch sees no GPU. To try the stages in Triton's interpreter, set TRITON_INTERPRET=1."
    return None


def main():
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    commands = stage_commands(is_interpreted)
    parser = argparse.ArgumentParser("python -m tests.gpu.stages", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(commands)}; default: all")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to install first, if it has any")
    parser.add_argument("--results", type=Path, required=True, help="the file to which all output is added")
    flags = parser.parse_args()
    names = " ".join(flags.stages).replace(",", " ").split() or list(commands)
    for name in names:
        if name not in commands:
            parser.error(f"there is no stage {name}; there are {', '.join(commands)}")

    results = Results(flags.results)
    results.say(f"#### gpu-check, {time.strftime('%Y-%m-%d %H:%M:%S')}")
    if refusal := set_up(flags.wheels, is_interpreted, results):
        results.say(refusal)
        sys.exit(1)
    have_passed = run_stages({name: commands[name] for name in names}, results)
    print(f"The results are in {results.path}")
    sys.exit(0 if have_passed else 1)


if __name__ == "__main__":
    main()
