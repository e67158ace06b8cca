import re
import subprocess
import sys


def test_the_gpu_benchmark_runs_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.shard", "--device", "cpu", "--shapes", "tiny"]
    rows = re.findall(r"^tiny +(decode|prefill).* ([\d.]+)%", subprocess.check_output(command, text=True), re.M)
    assert [kind for kind, share in rows if float(share) > 0] == ["decode", "decode", "prefill"]
