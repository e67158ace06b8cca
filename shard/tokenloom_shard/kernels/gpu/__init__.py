"""The Triton kernels behind the interface. The kernels themselves are in `triton/`."""

from tokenloom_shard.kernels.gpu.attention import TritonAttention
from tokenloom_shard.kernels.gpu.experts import TritonExperts
from tokenloom_shard.kernels.gpu.latent import TritonLatent
from tokenloom_shard.kernels.gpu.recurrent import TritonRecurrent
from tokenloom_shard.kernels.gpu.rows import TritonRows
from tokenloom_shard.kernels.gpu.sampling import TritonSampling
from tokenloom_shard.kernels.gpu.scan import TritonScan
from tokenloom_shard.kernels.gpu.split_norm import TritonSplitNorm


class TritonKernels(
    TritonAttention,
    TritonLatent,
    TritonScan,
    TritonRecurrent,
    TritonExperts,
    TritonSplitNorm,
    TritonRows,
    TritonSampling,
):
    """The kernels for a GPU. Activations are in `dtype`, and a launch returns before its work is done."""
