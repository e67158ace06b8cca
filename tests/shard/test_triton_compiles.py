import json
import os
import subprocess
import sys

import pytest

KERNELS = {"embed", "norm", "multiply", "rotate_and_store", "attend", "merge_segments", "logsumexp", "draw"}
KERNELS |= {"layer_norm", "narrow", "route", "mix"}


@pytest.mark.parametrize(("variants", "capability"), [("first", 90), ("all", 90), ("all", 80)])
def test_every_kernel_compiles_in_bfloat16_and_fits_the_card(variants, capability, tmp_path):
    shared_bytes = {80: 163, 90: 227}[capability] * 1024
    arguments = map(str, ["bfloat16", capability, shared_bytes, variants])
    command = [sys.executable, "-m", "tests.shard.compile_kernels", *arguments]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    reports = list(map(json.loads, subprocess.check_output(command, env=env).splitlines()))
    assert {report["name"] for report in reports} == KERNELS
    for report in reports:
        assert report["cubin"] > 0
        assert report["shared"] <= shared_bytes, report
        if report["name"] in ("multiply", "attend"):
            assert report["has_mma"] and report["is_pipelined"], report
