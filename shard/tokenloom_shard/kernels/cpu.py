"""The C kernels. Each method describes an operation, which runs at once or is recorded, to be replayed at each step."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.c_abi import (
    BF16_PAIRS,
    CODES,
    FOLDED,
    FORMATS,
    Adapters,
    Matrix,
    Op,
    PackedWeight,
    PagedCache,
)
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention, Experts, Gate, LowRank, Weight
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.scheduler.pages import PAGE_SIZE

SPAN_FLOATS = 3  # attention's scratch per row


class Recording:
    """Operations on buffers of full capacity. How many rows are in use is read from the batch when they run."""

    def __init__(self, batch: Batch, device: Device) -> None:
        self.ops: list[Op] = []  # since Python last had a turn
        self.kept: list[object] = []  # what they point to
        self.stages: list[Callable[[], object]] = []
        tokens = batch.count("tokens").data_ptr()
        outputs = batch.count("outputs").data_ptr()
        lists = [(batch.token_ids, tokens), (batch.position_ids, tokens), (batch.output_rows, outputs)]
        self.row_counts = {values.data_ptr(): count for values, count in lists}
        self.buffers: dict[int, Tensor] = {}  # by address
        self._device = device
        self._unused: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def buffer(self, like: Tensor, width: int) -> Tensor:
        """Once the model's code drops a buffer, the next layer gets it, and finds it in the CPU's cache."""
        unused = self._unused[len(like), width]
        memory = unused.pop() if unused else self._device.allocate((len(like), width), torch.float32)
        self.buffers[memory.data_ptr()] = memory
        loan = memory.numpy()
        weakref.finalize(loan, unused.append, memory)
        self.row_counts[memory.data_ptr()] = self.row_counts[like.data_ptr()]
        return torch.from_numpy(loan)


class CpuKernels(Kernels):
    batch_invariant = True

    def __init__(self, dtype: torch.dtype, device: Device, name: str, library: ctypes.CDLL) -> None:
        super().__init__(dtype, device)
        self.name = name
        self._library = library
        self._set = library.tl_kernels(name.encode()).contents
        self._lanes: int = self._set.lanes
        self._format = BF16_PAIRS if dtype == torch.bfloat16 and self._set.has_bf16_pairs else FORMATS[dtype]
        self._recording: Recording | None = None

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(1)  # two pools would spin on each other's cores
        self._library.tl_start_threads(count)

    def compile(self, forward: Callable[[Batch], Tensor], buffer: BatchBuffer) -> Callable[[], Tensor]:
        recording = self._recording = Recording(buffer.whole, self.device)
        result = forward(buffer.whole)
        self._end_stage(recording)
        self._recording = None

        def replay() -> Tensor:
            for stage in recording.stages:
                stage()
            return result[: buffer.counts.outputs]

        return replay

    def apply(self, change: Callable[[Tensor], None], x: Tensor) -> None:
        assert self._recording
        self._end_stage(self._recording)
        rows = ctypes.c_int32.from_address(self._recording.row_counts[x.data_ptr()])
        memory = self._recording.buffers[x.data_ptr()][:, : x.shape[1]]  # holding `x` would keep it from reuse
        self._recording.stages.append(lambda: change(memory[: rows.value]))

    def lay_out(self, weight: Tensor) -> Tensor:
        lanes, weight = self._lanes, _pad_rows(weight, 2 * self._lanes)
        is_bf16 = self.dtype == torch.bfloat16 and weight.is_floating_point()
        if is_bf16 and self._format == BF16_PAIRS:  # [panel][k / 2][column][k % 2]
            weight = functional.pad(weight, (0, 1)) if weight.shape[1] % 2 else weight
            panels: Tensor = weight.unflatten(1, (-1, 2)).unflatten(0, (-1, 2 * lanes)).transpose(1, 2)
        elif is_bf16:  # [panel][k][column % lanes][column / lanes]
            panels = weight.unflatten(0, (-1, 2, lanes)).permute(0, 3, 2, 1)
        else:  # [panel][k][column]
            panels = weight.unflatten(0, (-1, 2 * lanes)).transpose(1, 2)
        return panels

    def compress(self, laid_out: Tensor) -> Tensor:
        """See `fold.h`."""
        laid_out = laid_out.to(self.dtype)
        groups, rest = divmod(math.prod(laid_out.shape[1:]), 8 * self._lanes)
        if self.dtype != torch.bfloat16 or not self._set.fold or rest or not laid_out.numel():
            return laid_out
        panels = laid_out.flatten(1).contiguous().view(torch.float32)
        folded = torch.zeros(len(panels), 16 * (1 + -(-groups // 32)) + panels.shape[1])
        self._run(folded, Op(self._set.fold, x=_matrix(panels), y=_matrix(folded)))
        return folded.view(torch.int16)

    def interleave(self, both: Tensor) -> Tensor:
        halves = [_pad_rows(half, self._lanes).unflatten(0, (-1, self._lanes)) for half in both.chunk(2)]
        return torch.stack(halves, 1).flatten(0, 2)

    def page_shape(self, attention: Attention) -> tuple[int, ...]:
        return (attention.kv_heads, 2, PAGE_SIZE * self._padded(attention.head_dim))

    def embed(self, ids: Tensor, weight: Weight, first_id: int, scale: float = 1) -> Tensor:
        y, op = self._new(ids, weight.inputs), Op(self._set.embed, table=ids.data_ptr(), scalar=first_id, factor=scale)
        op.y, op.weight = _matrix(y), self._describe(weight)
        self._run(y, op)
        return y

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self._new(rows, x.shape[1])
        self._run(y, Op(self._set.take_rows, x=_matrix(x), y=_matrix(y), table=rows.data_ptr()))
        return y

    def norm(self, x: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1) -> Tensor:
        y, op = self._new(x, x.shape[1]), Op(self._set.norm, table=weight.data_ptr(), scalar=epsilon, factor=scale)
        op.x, op.y, op.z = _matrix(x), _matrix(y), Matrix() if update is None else _matrix(update)
        self._run(y, op)
        return y

    def layer_norm(self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        self._run(x, Op(self._set.layer_norm, x=_matrix(x), z=_matrix(update), table=weight.data_ptr(), scalar=epsilon))
        return x

    def linear(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        return self._multiply(self._set.linear, x, weight, low_rank)

    def logits(self, x: Tensor, weight: Weight, cap: float = 0) -> Tensor:
        return self._multiply(self._set.linear, x, weight, cap=cap)

    def gated(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None, gate: Gate = "silu") -> Tensor:
        return self._multiply(getattr(self._set, f"{gate}_gated"), x, weight, low_rank)

    def experts(self, x: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        scores, y, gathered = self.logits(x, experts.router), self._new(x, x.shape[1]), self._new(x, x.shape[1])
        first = [replace(weight, data=weight.data[0]) for weight in (experts.gate_up, experts.down)]
        gated, inner, _rounded = self._product(getattr(self._set, f"{experts.gate}_gated"), gathered, first[0])
        down, *_buffers = self._product(self._set.linear, inner, first[1])
        products, rows = (Op * 2)(gated, down), self._new(x, 1)
        op = Op(self._set.experts, x=_matrix(x), y=_matrix(y), z=_matrix(scores), table=ctypes.addressof(products))
        op.scratch, op.scalar, op.factor = rows.data_ptr(), experts.num_chosen, experts.normalizes
        self._run(y, op)
        if self._recording:
            self._recording.kept.append(products)
        return y

    def gelu(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(self._set.gelu, x, weight)

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        a = attention
        paged = _paged_cache(cache, batch, attention, self._format)
        x, y, spans = _matrix(qkv), self._new(qkv, a.heads * a.head_dim), self._new(qkv, SPAN_FLOATS)
        self._run(y, Op(self._set.rotate_and_store, x=x, cache=paged, table=a.rotary.data_ptr(), scalar=a.epsilon))
        op = Op(self._set.attend, x=x, y=_matrix(y), cache=paged, scratch=spans.data_ptr(), scalar=a.scale)
        op.factor = a.cap
        self._run(y, op)
        return y

    def logsumexp(self, logits: Tensor) -> Tensor:
        y = self._new(logits, 1)
        self._run(y, Op(self._set.logsumexp, x=_matrix(logits), y=_matrix(y)))
        return y[:, 0]

    def draw(self, logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        assert settings.dtype == torch.float64 and settings.shape == (len(logits), 5) and settings.is_contiguous()
        y, z = self._new(logits, 2), self._new(logits, logits.shape[1])
        self._run(y, Op(self._set.draw, x=_matrix(logits), y=_matrix(y), z=_matrix(z), table=settings.data_ptr()))
        return y[:, 0].long(), y[:, 1]

    def _end_stage(self, recording: Recording) -> None:
        ops, recording.ops = recording.ops, []
        recording.stages.append(partial(self._library.tl_run, (Op * len(ops))(*ops), len(ops)))

    def _pack_bias(self, bias: Tensor) -> Tensor:
        return _pad_rows(bias, 2 * self._lanes).float().clone()

    def _product(self, kernel: int, x: Tensor, weight: Weight) -> tuple[Op, Tensor, Tensor | None]:
        """An operation, its output and its scratch, both of which must be held until it has run or is recorded."""
        assert x.shape[1] == weight.inputs
        y, coding = self._new(x, weight.outputs), weight.coding
        op, rounded = Op(kernel, x=_matrix(x), y=_matrix(y), weight=self._describe(weight)), None
        if coding or self._format == BF16_PAIRS:
            width = coding.depth // 2 + coding.depth // coding.block if coding else -(-weight.inputs // 2)
            op.z = _matrix(rounded := self._new(x, width))
        return op, y, rounded

    def _multiply(
        self, kernel: int, x: Tensor, weight: Weight, low_rank: LowRank | None = None, cap: float = 0
    ) -> Tensor:
        op, y, rounded = self._product(kernel, x, weight)
        op.factor = cap
        if low_rank:
            narrow = self._new(x, low_rank.max_rank)
            pairs = self._new(x, weight.inputs) if weight.coding or rounded is None else rounded
            arrays = (low_rank.pool, low_rank.table, low_rank.slots, low_rank.count)
            op.adapters = Adapters(*map(_address, arrays), self._format, _matrix(narrow), _matrix(pairs))
        self._run(y, op)
        return y

    def _describe(self, weight: Weight) -> PackedWeight:
        data, coding = weight.data, weight.coding
        packed = PackedWeight(data.data_ptr(), _address(weight.bias), format=self._format, depth=weight.inputs)
        packed.columns, packed.panel_bytes = len(data) * 2 * self._lanes, data.stride(0) * data.itemsize
        if data.dtype == torch.int16:
            packed.format = FOLDED
        elif coding:
            packed.format, packed.order = CODES[coding.bits], _address(coding.order)
            packed.depth, packed.block = coding.depth, coding.block
        return packed

    def _padded(self, width: int) -> int:
        return width + -width % (2 * self._lanes)

    def _new(self, like: Tensor, width: int) -> Tensor:
        """As many rows as `like`, each with room for whole panels."""
        padded = self._padded(width)
        rows = self._recording.buffer(like, padded) if self._recording else torch.empty(len(like), padded)
        return rows if padded == width else rows[:, :width]

    def _run(self, output: Tensor, op: Op) -> None:
        if self._recording:
            op.rows = self._recording.row_counts[output.data_ptr()]
            self._recording.ops.append(op)
        else:
            rows = ctypes.c_int32(len(output))
            op.rows = ctypes.addressof(rows)
            self._library.tl_run(op, 1)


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
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
