"""Describes paged attention to the C kernels."""

from ctypes import Structure, c_double, c_int64, c_void_p

from torch import Tensor

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cpu.abi import CACHE_CODES, Op, address_of, fields, matrix
from tokenloom_shard.kernels.cpu.base import CpuBase
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.reference.cache_codes import part_bytes

SCRATCH_FLOATS = 8  # for each row: a `table_view` and two int32, as attention_teams.h asks


class PagedAttention(Structure):
    """Mirrors `paged_attention` in kv_cache.h."""

    _fields_ = (
        ("data", c_void_p),
        *fields(c_int64, "format frame_bytes frames_per_page frame_offset"),
        *fields(c_int64, "heads kv_heads head_dim window rotary_dim context pair_distance"),
        *fields(c_int64, "query_step keys_start values_start stores norms_values is_gated"),
        *fields(c_double, "scale cap epsilon"),
        *fields(c_void_p, "rotary bias head_norm query_scales sinks axes num_sequences sequence_indices positions"),
        *fields(c_void_p, "position_ids height_ids width_ids last_visible query_starts table_starts page_tables"),
    )


class CpuAttention(CpuBase):
    """Calls the kernels of `c/kv_cache.h` and `c/attention_teams.h`."""

    def page_shape(self, attention: Attention) -> tuple[int, ...]:
        width = self._padded(attention.head_dim)
        size = part_bytes(width) // self.dtype.itemsize if attention.has_codes else PAGE_SIZE * width
        return (attention.kv_heads, 2, size)

    def attend(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention, keys_read: Tensor | None = None
    ) -> Tensor:
        """If `keys_read` is given, as zeros [tokens, kv heads], its sum becomes the number of keys that tiles read."""
        paged = paged_attention(cache, batch, attention, self._format)
        y = self._new(qkv, attention.heads * attention.head_dim)
        scratch = self._new(qkv, SCRATCH_FLOATS)
        x = matrix(qkv)
        self._run(y, Op(self._kernel("rotate_and_store"), x=x), paged)
        op = Op(self._kernel("attend"), x=x, y=matrix(y), scratch=scratch.data_ptr())
        if keys_read is not None:
            op.z = matrix(keys_read)
        self._run(y, op, paged)
        return y


def paged_attention(cache: LayerCache, batch: Batch, attention: Attention, float_format: int) -> PagedAttention:
    context, rotary_dim = attention.rotary.shape
    return PagedAttention(
        data=cache.frames.data_ptr(),
        format=CACHE_CODES.get(attention.cache_dtype, float_format),
        frame_bytes=cache.frames.stride(0) * cache.frames.itemsize,
        frames_per_page=cache.frames_per_page,
        frame_offset=cache.frame_offset,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        window=attention.window,
        rotary_dim=rotary_dim,
        context=context,
        pair_distance=attention.pair_distance,
        query_step=attention.query_step,
        keys_start=attention.keys_start,
        values_start=attention.values_start,
        stores=attention.projections != "q",
        norms_values=attention.norms_values,
        is_gated=attention.is_gated,
        scale=attention.scale,
        cap=attention.cap,
        epsilon=attention.epsilon,
        rotary=attention.rotary.data_ptr(),
        bias=address_of(attention.bias),
        head_norm=address_of(attention.head_norm),
        query_scales=address_of(attention.query_scales),
        sinks=address_of(attention.sinks),
        axes=address_of(attention.axes),
        num_sequences=batch.count("sequences").data_ptr(),
        sequence_indices=batch.sequence_indices.data_ptr(),
        positions=batch.positions.data_ptr(),
        position_ids=batch.position_ids.data_ptr(),
        height_ids=batch.height_ids.data_ptr(),
        width_ids=batch.width_ids.data_ptr(),
        last_visible=attention.last_visible(batch).data_ptr(),
        query_starts=batch.query_starts.data_ptr(),
        table_starts=batch.table_starts[cache.group].data_ptr(),
        page_tables=batch.page_tables.data_ptr(),
    )
