"""What the ranks exchange outside a model's steps."""

import subprocess
import sys

SHARING = """
import sys
import torch
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import TensorParallelGroup, Placement

rank = int(sys.argv[1])
group = TensorParallelGroup(Placement(rank, 2, sys.argv[2]), Device())
for data in (b"", b"\\0a\\0", bytes(range(256)) * 1000):
    assert group.broadcast_bytes(data if rank == 0 else b"ignored") == data
group.all_gather_ints(0)  # so that neither leaves early
torch.distributed.destroy_process_group()
"""


def test_rank_0s_bytes_of_any_length_reach_the_others(tmp_path):
    ranks = [subprocess.Popen([sys.executable, "-c", SHARING, str(rank), tmp_path / "meeting"]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
