"""From a step's hidden states to embeddings and class scores, without waiting for the device."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.model.network import Network
from tokenloom_shard.scheduler.planner import Chunk, Result
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_text.pooling_config import PoolingConfig

PER_TOKEN = (pb.TASK_TOKEN_EMBED, pb.TASK_TOKEN_CLASSIFY)
ONE = 2.0**36  # states are summed as integers, so that neither order nor chunking changes a bit
BROKEN_STATES = "The model's output was NaN or infinite"


class Pooler:
    def __init__(self, network: Network, pooling_config: PoolingConfig) -> None:
        self._network = network
        self._kernels = network.kernels
        self._pooling_config = pooling_config

    def prepare(self, sequence: Sequence) -> None:
        """Say which tokens' states are needed."""
        asked, config, modes = sequence.request.pooling, self._network.config, self._pooling_config.pooling_mode
        first, end = asked.skip_tokens, len(sequence.tokens)
        if asked.task == pb.TASK_CLASSIFY and not config.is_encoder:  # it was trained on the last that is not padding
            while end > first + 1 and sequence.tokens[end - 1] == config.pad_token_id:
                end -= 1
        if asked.task not in PER_TOKEN:
            first, end = (first, first + 1) if modes == ["cls"] else (end - 1 if modes == ["lasttoken"] else first, end)
        sequence.next_hidden, sequence.end_hidden = first, end

    def pool(self, chunks: list[Chunk], hidden: Tensor) -> Callable[[], list[Result]]:
        """`hidden` has the rows of each chunk's `hidden`, end to end. The function returned waits for the device."""
        tasks = np.array([chunk.sequence.request.pooling.task for chunk in chunks])
        lengths = np.array([len(chunk.hidden) for chunk in chunks])
        groups: list[list[tuple[int, int]]] = []  # for each tensor: the chunks that have rows in it, and how many
        tensors = []
        for task in np.unique(tasks[lengths > 0]):
            is_ours, values = (tasks == task) & (lengths > 0), hidden
            if lengths[is_ours].sum() < len(hidden):
                values = hidden[self._upload(np.flatnonzero(is_ours.repeat(lengths)))]
            indices = np.flatnonzero(is_ours).tolist()
            if task not in PER_TOKEN:
                values = self._reduce([chunks[i] for i in indices], values.float())
            tensors.append(values.to(torch.float32, copy=True) if task == pb.TASK_TOKEN_EMBED else self._head(values))
            groups.append([(i, lengths[i] if task in PER_TOKEN else 1) for i in indices])
        wait = self._kernels.device.download(tensors)

        def read() -> list[Result]:
            results = [Result() for _ in chunks]
            for group, tensor in zip(groups, wait(), strict=True):
                rest = tensor.numpy()
                for index, count in group:
                    sequence, rows, rest = chunks[index].sequence, rest[:count], rest[count:]
                    if tasks[index] in PER_TOKEN or chunks[index].hidden.stop == sequence.end_hidden:
                        results[index] = self._finish(rows, sequence.request.pooling)
            return results

        return read

    def _reduce(self, chunks: list[Chunk], hidden: Tensor) -> Tensor:
        """A row for each chunk. One whose sequence goes on leaves its totals there, for the next chunk."""
        spans = [(c.sequence.next_hidden, c.sequence.end_hidden, c.hidden.start, len(c.hidden)) for c in chunks]
        lengths = np.array(spans)[:, 3]
        first, end, start, _ = np.array(spans).repeat(lengths, 0).T
        position = start + np.arange(len(hidden)) - (lengths.cumsum() - lengths).repeat(lengths)
        weights = {
            "cls": position == first,
            "lasttoken": position == end - 1,
            "max": np.ones(len(hidden)),
            "mean": 1 / (end - first),
            "mean_sqrt_len_tokens": 1 / np.sqrt(end - first),
            "weightedmean": 2 * (position + 1) / (end * (end + 1) - first * (first + 1)),
        }
        owners, modes = self._upload(np.arange(len(chunks)).repeat(lengths)), self._pooling_config.pooling_mode
        totals = []
        for mode in modes:
            values = (hidden * self._upload((weights[mode] * ONE).astype(np.float32))[:, None]).long()
            total = values.new_zeros(len(chunks), hidden.shape[1])
            if mode == "max":
                totals.append(
                    total.scatter_reduce_(0, owners[:, None].expand_as(values), values, "amax", include_self=False)
                )
            else:
                totals.append(total.index_add_(0, owners, values))
        totals.append(hidden.new_zeros(len(chunks), 1).index_add_(0, owners, hidden.sum(1, True) * 0))  # keeps NaN

        for row, chunk in enumerate(chunks):
            sequence = chunk.sequence
            if chunk.hidden.start > sequence.next_hidden:
                for kind, total, earlier in zip([*modes, ""], totals, sequence.pooled_so_far, strict=True):
                    total[row] = total[row].maximum(earlier) if kind == "max" else total[row] + earlier
            if chunk.hidden.stop < sequence.end_hidden:
                sequence.pooled_so_far = [total[row].clone() for total in totals]
        return torch.cat(totals[:-1], 1).float() / ONE + totals[-1]

    def _head(self, x: Tensor) -> Tensor:
        for layer in self._network.pooling_head:
            x = self._kernels.logits(x.to(self._kernels.activation_dtype), layer.weight)
            if layer.activation != "identity":  # in float32, torch's last bit can depend on the place in the tensor
                x = getattr(functional, layer.activation)(x.double()).float()
        return x

    def _finish(self, rows: NDArray[np.float32], asked: pb.Pooling) -> Result:
        if not np.isfinite(rows).all():
            return Result(error=BROKEN_STATES)
        pooling_config, is_said = self._pooling_config, asked.HasField("activation")
        width = asked.dimensions or (pooling_config.truncate_dim if asked.task == pb.TASK_EMBED else None)
        # Left to itself, sentence-transformers cuts a vector after it has scaled it.
        values = rows[:, : width if is_said or asked.dimensions else None].astype(np.float64)
        if pooling_config.task == "embed":
            if asked.activation if is_said else pooling_config.normalizes:
                values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        elif (asked.activation or not is_said) and pooling_config.activation_fn != "identity":
            is_soft = pooling_config.activation_fn == "softmax"
            totals = np.logaddexp.reduce(values, 1, keepdims=True) if is_soft else np.logaddexp(0, values)
            values = np.exp(values - totals)
        return Result(pooled=values[:, :width].astype("<f4").tobytes())

    def _upload(self, values: NDArray[np.generic]) -> Tensor:
        return self._kernels.device.upload(torch.from_numpy(values))
