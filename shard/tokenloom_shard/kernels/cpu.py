"""The C kernels. Each method describes an operation, which runs at once or is recorded, to be replayed at each step."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.c_abi import (
    BF16_PAIRS,
    CODES,
    FOLDED,
    FORMATS,
    Matrix,
    Op,
    PackedAdapters,
    PackedWeight,
    PagedCache,
)
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention, Experts, Gate, LowRank, Weight
from tokenloom_shard.kernels.recording import Recording
from tokenloom_shard.kernels.reference import Kernels

SPAN_FLOATS = 3  # the size of a `span` in attention.h, of which attention needs one for each row
LINE_FLOATS = 16  # in one of the CPU's cache lines


class _PreparedMatmul(NamedTuple):
    """An operation and the buffers that it points to, which must be held until it has run or is recorded."""

    op: Op
    y: Tensor
    rounded_x: Tensor | None


class CpuKernels(Kernels):
    """One instruction set's C kernels. Activations are float32, and weights lie in panels of two vectors' columns."""

    batch_invariant = True

    def __init__(self, dtype: torch.dtype, device: Device, name: str, library: ctypes.CDLL) -> None:
        super().__init__(dtype, device)
        self.name = name
        self._library = library
        self._set = library.tl_kernels(name.encode()).contents
        self._lanes: int = self._set.lanes  # floats in a vector
        self._panel_columns: int = 2 * self._lanes
        self._format = BF16_PAIRS if dtype == torch.bfloat16 and self._set.has_bf16_pairs else FORMATS[dtype]
        self._recording: Recording | None = None  # while `compile` runs

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(1)  # two pools would spin on each other's cores
        self._library.tl_start_threads(count)

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        recording = Recording(buffer.whole, self.device, self._library)
        self._recording = recording
        with recording.forbidding_torch():
            result = forward(buffer.whole)
        recording.end_stage()
        self._recording = None

        def replay() -> Tensor:
            recording.replay()
            return result[: buffer.counts.outputs]

        return replay

    def apply(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        assert self._recording
        self._recording.add_python(change, x)

    def lay_out(self, weight: Tensor) -> Tensor:
        """Cut the outputs into panels, as `packed_index` in vector.h finds them. k counts the inputs."""
        weight = _pad_rows(weight, self._panel_columns)
        is_bf16 = self.dtype == torch.bfloat16 and weight.is_floating_point()
        panels: Tensor
        if is_bf16 and self._format == BF16_PAIRS:  # [panel][k / 2][column][k % 2]
            if weight.shape[1] % 2:
                weight = functional.pad(weight, (0, 1))
            panels = weight.unflatten(1, (-1, 2)).unflatten(0, (-1, self._panel_columns)).transpose(1, 2)
        elif is_bf16:  # [panel][k][column % lanes][column / lanes]
            panels = weight.unflatten(0, (-1, 2, self._lanes)).permute(0, 3, 2, 1)
        else:  # [panel][k][column]
            panels = weight.unflatten(0, (-1, self._panel_columns)).transpose(1, 2)
        return panels

    def compress(self, laid_out: Tensor) -> Tensor:
        """Fold bfloat16 weights into 12 bits each, as fold.h describes. A folded weight is known by being int16."""
        laid_out = laid_out.to(self.dtype)
        group_weights = 8 * self._lanes  # four vectors of 16-bit numbers
        num_groups, rest = divmod(math.prod(laid_out.shape[1:]), group_weights)
        if self.dtype != torch.bfloat16 or not self._set.fold or rest or not laid_out.numel():
            return laid_out
        panels = laid_out.flatten(1).contiguous().view(torch.float32)
        header_lines = math.ceil(num_groups / (2 * LINE_FLOATS))  # 16 bits for each group
        offset_lines = 1
        folded = torch.zeros(len(panels), LINE_FLOATS * (offset_lines + header_lines) + panels.shape[1])
        self._run(folded, Op(self._set.fold, x=_matrix(panels), y=_matrix(folded)))
        return folded.view(torch.int16)

    def interleave(self, both: Tensor) -> Tensor:
        halves = [_pad_rows(half, self._lanes).unflatten(0, (-1, self._lanes)) for half in both.chunk(2)]
        return torch.stack(halves, 1).flatten(0, 2)

    def page_shape(self, attention: Attention) -> tuple[int, ...]:
        return (attention.kv_heads, 2, PAGE_SIZE * self._padded(attention.head_dim))

    def _pack_bias(self, bias: Tensor) -> Tensor:
        return _pad_rows(bias, self._panel_columns).float().clone()

    def embed(self, ids: Tensor, weight: Weight, first_id: int, scale: float = 1) -> Tensor:
        y = self._new(ids, weight.inputs)
        op = Op(self._set.embed, y=_matrix(y), indices=ids.data_ptr(), first_id=first_id, scale=scale)
        op.weight = self._describe(weight)
        self._run(y, op)
        return y

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self._new(rows, x.shape[1])
        self._run(y, Op(self._set.take_rows, x=_matrix(x), y=_matrix(y), indices=rows.data_ptr()))
        return y

    def norm(self, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1) -> Tensor:
        y = self._new(x, x.shape[1])
        op = Op(self._set.norm, x=_matrix(x), y=_matrix(y), gains=weight.data_ptr(), epsilon=epsilon, scale=scale)
        if update is not None:
            op.z = _matrix(update)
        self._run(y, op)
        return y

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        op = Op(self._set.layer_norm, x=_matrix(x), z=_matrix(update), gains=weight.data_ptr(), epsilon=epsilon)
        self._run(x, op)
        return x

    def linear(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        return self._matmul(self._set.linear, x, weight, low_rank)

    def logits(self, x: Tensor, weight: Weight, cap: float = 0) -> Tensor:
        return self._matmul(self._set.linear, x, weight, cap=cap)

    def gated(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None, gate: Gate = "silu") -> Tensor:
        return self._matmul(self._gated_kernel(gate), x, weight, low_rank)

    def gelu(self, x: Tensor, weight: Weight) -> Tensor:
        return self._matmul(self._set.gelu, x, weight)

    def experts(self, x: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        scores = self.logits(x, experts.router)
        y = self._new(x, x.shape[1])
        gathered = self._new(x, x.shape[1])  # the rows that chose one expert
        gate_up = self._prepare_matmul(self._gated_kernel(experts.gate), gathered, _first_expert(experts.gate_up))
        down = self._prepare_matmul(self._set.linear, gate_up.y, _first_expert(experts.down))
        matmuls = (Op * 2)(gate_up.op, down.op)
        row_numbers = self._new(x, 1)
        op = Op(
            self._set.experts,
            x=_matrix(x),
            y=_matrix(y),
            z=_matrix(scores),
            matmuls=ctypes.addressof(matmuls),
            scratch=row_numbers.data_ptr(),
            num_chosen=experts.num_chosen,
            normalizes=experts.normalizes,
        )
        self._run(y, op)
        if self._recording:
            self._recording.keep(matmuls)
        return y

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        paged = _paged_cache(cache, batch, attention, self._format)
        y = self._new(qkv, attention.heads * attention.head_dim)
        spans = self._new(qkv, SPAN_FLOATS)
        x = _matrix(qkv)
        rotary = attention.rotary.data_ptr()
        self._run(y, Op(self._set.rotate_and_store, x=x, cache=paged, rotary=rotary, epsilon=attention.epsilon))
        op = Op(self._set.attend, x=x, y=_matrix(y), cache=paged, score_scale=attention.scale, cap=attention.cap)
        op.scratch = spans.data_ptr()
        self._run(y, op)
        return y

    def logsumexp(self, logits: Tensor) -> Tensor:
        y = self._new(logits, 1)
        self._run(y, Op(self._set.logsumexp, x=_matrix(logits), y=_matrix(y)))
        return y[:, 0]

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        assert settings.dtype == torch.float64 and settings.shape == (len(logits), 5) and settings.is_contiguous()
        y = self._new(logits, 2)
        weights = self._new(logits, logits.shape[1])
        op = Op(self._set.draw, x=_matrix(logits), y=_matrix(y), z=_matrix(weights), settings=settings.data_ptr())
        self._run(y, op)
        return y[:, 0].long(), y[:, 1]

    def _gated_kernel(self, gate: Gate) -> int:
        kernel: int = self._set.silu_gated if gate == "silu" else self._set.gelu_gated
        return kernel

    def _matmul(
        self, kernel: int, x: Tensor, weight: Weight, low_rank: LowRank | None = None, cap: float = 0
    ) -> Tensor:
        op, y, rounded_x = self._prepare_matmul(kernel, x, weight)
        op.cap = cap
        if low_rank:
            narrow = self._new(x, low_rank.max_rank)
            # An adapter shares the weight's rounded x, if that is in pairs.
            pairs = self._new(x, weight.inputs) if weight.coding or rounded_x is None else rounded_x
            op.adapters = PackedAdapters(
                pool=low_rank.pool.data_ptr(),
                table=low_rank.table.data_ptr(),
                slots=low_rank.slots.data_ptr(),
                count=low_rank.count.data_ptr(),
                format=self._format,
                narrow=_matrix(narrow),
                pairs=_matrix(pairs),
            )
        self._run(y, op)
        return y

    def _prepare_matmul(self, kernel: int, x: Tensor, weight: Weight) -> _PreparedMatmul:
        assert x.shape[1] == weight.inputs
        y = self._new(x, weight.outputs)
        op = Op(kernel, x=_matrix(x), y=_matrix(y), weight=self._describe(weight))
        if coding := weight.coding:  # 16 bits for each input, and a scale for each block
            rounded_x = self._new(x, coding.depth // 2 + coding.depth // coding.block)
        elif self._format == BF16_PAIRS:
            rounded_x = self._new(x, math.ceil(weight.inputs / 2))
        else:
            return _PreparedMatmul(op, y, None)
        op.z = _matrix(rounded_x)
        return _PreparedMatmul(op, y, rounded_x)

    def _describe(self, weight: Weight) -> PackedWeight:
        data = weight.data
        packed = PackedWeight(data.data_ptr(), _address(weight.bias), format=self._format, depth=weight.inputs)
        packed.columns = len(data) * self._panel_columns
        packed.panel_bytes = data.stride(0) * data.itemsize
        if data.dtype == torch.int16:
            packed.format = FOLDED
        elif coding := weight.coding:
            packed.format = CODES[coding.bits]
            packed.order = _address(coding.order)
            packed.depth = coding.depth
            packed.block = coding.block
        return packed

    def _padded(self, width: int) -> int:
        return width + -width % self._panel_columns

    def _new(self, like: Tensor, width: int) -> Tensor:
        """Give as many rows as `like` has, each with room for whole panels."""
        padded = self._padded(width)
        rows = self._recording.lend_buffer(like, padded) if self._recording else torch.empty(len(like), padded)
        return rows if padded == width else rows[:, :width]

    def _run(self, output: Tensor, op: Op) -> None:
        """Run or record an operation on as many rows as `output` has."""
        if self._recording:
            self._recording.add_op(op, output)
        else:
            rows = ctypes.c_int32(len(output))
            op.rows = ctypes.addressof(rows)
            self._library.tl_run(op, 1)


def _first_expert(weight: Weight) -> Weight:
    return replace(weight, data=weight.data[0])


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _paged_cache(cache: LayerCache, batch: Batch, attention: Attention, cache_format: int) -> PagedCache:
    context, rotary_dim = attention.rotary.shape
    return PagedCache(
        data=cache.frames.data_ptr(),
        frames_per_page=cache.frames_per_page,
        frame_offset=cache.frame_offset,
        format=cache_format,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        window=attention.window,
        rotary_dim=rotary_dim,
        context=context,
        bias=_address(attention.bias),
        head_norm=_address(attention.head_norm),
        axes=_address(attention.axes),
        num_sequences=batch.count("sequences").data_ptr(),
        sequence_indices=batch.sequence_indices.data_ptr(),
        positions=batch.positions.data_ptr(),
        position_ids=batch.position_ids.data_ptr(),
        height_ids=batch.height_ids.data_ptr(),
        width_ids=batch.width_ids.data_ptr(),
        last_visible=batch.last_visible.data_ptr(),
        query_starts=batch.query_starts.data_ptr(),
        table_starts=batch.table_starts[cache.group].data_ptr(),
        page_tables=batch.page_tables.data_ptr(),
    )


def _matrix(tensor: Tensor) -> Matrix:
    row_stride, column_stride = tensor.stride()
    assert tensor.dtype == torch.float32 and column_stride == 1
    return Matrix(tensor.data_ptr(), tensor.shape[1], row_stride)


def _pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    missing = -len(tensor) % multiple
    if not missing:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
