"""From a step's final states to embeddings and class scores."""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.model.network import Network
from tokenloom_shard.scheduler.chunk import Chunk, ChunkResult, PendingResults
from tokenloom_shard.scheduler.transcript import Transcript
from tokenloom_text.pooling_config import PoolingConfig

PER_TOKEN_TASKS = (pb.TASK_TOKEN_EMBED, pb.TASK_TOKEN_CLASSIFY)
FIXED_POINT_ONE = 2.0**36  # states are summed as integers, so that neither order nor chunking changes a bit
SMALLEST_NORM = 1e-12
BROKEN_STATES = "The model's output was NaN or infinite"


@dataclass
class PoolingState:
    """What the pooler knows of one input."""

    asked: pb.Pooling
    positions: range  # the tokens whose states are pooled
    totals: list[Tensor] = field(default_factory=list)  # over its earlier chunks: a row for each mode, and a NaN marker


class _Part(NamedTuple):
    """One chunk that yields states."""

    chunk_index: int
    positions: range
    state: PoolingState

    @property
    def is_last(self) -> bool:
        return self.positions.stop == self.state.positions.stop


class Pooler:
    """Owns the running totals of every input to embed or classify. An input may take several steps."""

    def __init__(self, network: Network, config: PoolingConfig) -> None:
        self._network = network
        self._kernels = network.kernels
        self.config = config
        self._states: WeakKeyDictionary[Transcript, PoolingState] = WeakKeyDictionary()

    def add(self, transcript: Transcript, request: pb.Sequence) -> range:
        """Take on an input, and say which tokens' states it needs."""
        asked = pb.Pooling()
        asked.CopyFrom(request.pooling)  # a part of a message keeps all of it in memory
        tokens = transcript.tokens
        positions = range(asked.skip_tokens, len(tokens))

        model = self._network.config
        if asked.task == pb.TASK_CLASSIFY and not model.is_encoder:  # it was trained on the last that is not padding
            while len(positions) > 1 and tokens[positions[-1]] == model.pad_token_id:
                positions = positions[:-1]
        if asked.task not in PER_TOKEN_TASKS:
            if self.config.pooling_mode == ["cls"]:
                positions = positions[:1]
            elif self.config.pooling_mode == ["lasttoken"]:
                positions = positions[-1:]
        self._states[transcript] = PoolingState(asked, positions)
        return positions

    def pool(self, chunks: list[Chunk], hidden: Tensor) -> PendingResults:
        """Start the rest of a step. `hidden` has the rows of each chunk's `hidden`, end to end."""
        parts = [
            _Part(i, chunk.hidden, self._states[chunk.transcript]) for i, chunk in enumerate(chunks) if chunk.hidden
        ]
        parts_by_task: dict[pb.Task, list[_Part]] = {}
        for part in parts:
            parts_by_task.setdefault(part.state.asked.task, []).append(part)

        tensors = []
        for task, own_parts in parts_by_task.items():
            rows = hidden if len(own_parts) == len(parts) else hidden[self._rows_of(task, parts)]
            if task not in PER_TOKEN_TASKS:
                rows = self._reduce(own_parts, rows.float())
            tensors.append(rows.to(torch.float32, copy=True) if task == pb.TASK_TOKEN_EMBED else self._run_head(rows))
        wait_for_tensors = self._kernels.device.download(tensors)

        def wait() -> list[ChunkResult]:
            results = [ChunkResult() for _ in chunks]
            for (task, own_parts), tensor in zip(parts_by_task.items(), wait_for_tensors(), strict=True):
                values = tensor.numpy()
                start = 0
                for part in own_parts:
                    end = start + (len(part.positions) if task in PER_TOKEN_TASKS else 1)
                    if task in PER_TOKEN_TASKS or part.is_last:
                        results[part.chunk_index] = self._finish(values[start:end], part.state.asked)
                    start = end
            return results

        return wait

    def _rows_of(self, task: pb.Task, parts: list[_Part]) -> Tensor:
        has_task = np.array([part.state.asked.task == task for part in parts])
        lengths = [len(part.positions) for part in parts]
        return self._upload(np.flatnonzero(has_task.repeat(lengths)))

    def _reduce(self, parts: list[_Part], hidden: Tensor) -> Tensor:
        """Pool each part's rows into one, together with the earlier parts of its input."""
        lengths = [len(part.positions) for part in parts]
        part_of_row = self._upload(np.arange(len(parts)).repeat(lengths))
        weights = _row_weights(parts)
        totals = []
        for mode in self.config.pooling_mode:
            values = (hidden * self._upload((weights[mode] * FIXED_POINT_ONE).astype(np.float32))[:, None]).long()
            total = values.new_zeros(len(parts), hidden.shape[1])
            if mode == "max":
                total.scatter_reduce_(0, part_of_row[:, None].expand_as(values), values, "amax", include_self=False)
            else:
                total.index_add_(0, part_of_row, values)
            totals.append(total)
        # Integers have no NaN. This is 0 for a part whose states are all finite, and NaN for any other.
        nan_marker = hidden.new_zeros(len(parts), 1).index_add_(0, part_of_row, hidden.sum(1, True) * 0)
        self._carry_totals(parts, [*totals, nan_marker])
        return torch.cat(totals, 1).float() / FIXED_POINT_ONE + nan_marker

    def _carry_totals(self, parts: list[_Part], totals: list[Tensor]) -> None:
        """Add what each input's earlier parts left, and leave the result for its next part, if it has one."""
        modes = [*self.config.pooling_mode, "NaN marker"]
        for row, part in enumerate(parts):
            state = part.state
            if part.positions.start > state.positions.start:
                for mode, total, earlier in zip(modes, totals, state.totals, strict=True):
                    total[row] = total[row].maximum(earlier) if mode == "max" else total[row] + earlier
            if not part.is_last:
                state.totals = [total[row].clone() for total in totals]

    def _run_head(self, x: Tensor) -> Tensor:
        for layer in self._network.pooling_head:
            x = self._kernels.logits(x.to(self._kernels.activation_dtype), layer.weight)
            if layer.activation != "identity":  # in float32, torch's last bit can depend on the place in the tensor
                x = getattr(functional, layer.activation)(x.double()).float()
        return x

    def _finish(self, rows: NDArray[np.float32], asked: pb.Pooling) -> ChunkResult:
        """Cut and scale an embedding, or turn a classifier's logits into scores."""
        if not np.isfinite(rows).all():
            return ChunkResult(failure=pb.Finish(reason=pb.FINISH_REASON_FAILED, message=BROKEN_STATES))
        config = self.config
        width = asked.dimensions or (config.truncate_dim if asked.task == pb.TASK_EMBED else None)
        values = rows.astype(np.float64)
        # Left to itself, sentence-transformers cuts a vector only after it has scaled it.
        if asked.HasField("activation") or asked.dimensions:
            values = rows[:, :width].astype(np.float64)

        is_embedding = config.task == "embed"
        usual_activation = config.normalizes if is_embedding else True
        activates = asked.activation if asked.HasField("activation") else usual_activation
        if activates and is_embedding:
            values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), SMALLEST_NORM)
        elif activates and config.activation_fn == "softmax":
            values = np.exp(values - np.logaddexp.reduce(values, 1, keepdims=True))
        elif activates and config.activation_fn != "identity":  # the sigmoid
            values = np.exp(values - np.logaddexp(0, values))
        return ChunkResult(pooled=values[:, :width].astype("<f4").tobytes())

    def _upload(self, values: NDArray[np.generic]) -> Tensor:
        return self._kernels.device.upload(torch.from_numpy(values))


def _row_weights(parts: list[_Part]) -> dict[str, NDArray[np.float64]]:
    """Give each row's weight in each pooling mode."""
    lengths = [len(part.positions) for part in parts]
    position = np.concatenate([np.arange(part.positions.start, part.positions.stop) for part in parts])
    first = np.array([part.state.positions.start for part in parts]).repeat(lengths)
    end = np.array([part.state.positions.stop for part in parts]).repeat(lengths)
    return {
        "cls": position == first,
        "lasttoken": position == end - 1,
        "max": np.ones(len(position)),
        "mean": 1 / (end - first),
        "mean_sqrt_len_tokens": 1 / np.sqrt(end - first),
        "weightedmean": 2 * (position + 1) / (end * (end + 1) - first * (first + 1)),
    }
