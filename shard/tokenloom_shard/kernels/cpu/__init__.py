"""The C kernels. Each method describes an operation, which runs at once or is recorded, to be replayed at each step."""

from tokenloom_shard.kernels.cpu.attention import CpuAttention
from tokenloom_shard.kernels.cpu.experts import CpuExperts
from tokenloom_shard.kernels.cpu.latent import CpuLatent
from tokenloom_shard.kernels.cpu.recurrent import CpuRecurrent
from tokenloom_shard.kernels.cpu.rows import CpuRows
from tokenloom_shard.kernels.cpu.sampling import CpuSampling
from tokenloom_shard.kernels.cpu.scan import CpuScan
from tokenloom_shard.kernels.cpu.split_norm import CpuSplitNorm


class CpuKernels(CpuAttention, CpuLatent, CpuScan, CpuRecurrent, CpuExperts, CpuSplitNorm, CpuRows, CpuSampling):
    """One instruction set's C kernels. Activations are float32, and weights lie in panels of two vectors' columns."""
