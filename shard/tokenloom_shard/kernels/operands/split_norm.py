"""What the kernels are told of RMS norms whose numbers may be spread over several ranks."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class SplitNorm:
    """Some RMS norms side by side in a row. A rank may have all the columns of one, a part of them, or none."""

    parts: Tensor  # int32 [norms, 2]: where this rank's columns of each start and end
    shares: Tensor  # float32 [norms]: what turns their sum of squares into this rank's term of the mean square
    gains: Tensor  # float32, by column, up to the last part's end
    epsilon: float
