"""Unpacks the small integers that quantisation libraries store several to a word."""

import math

import torch
from torch import Tensor
from torch.nn import functional

WORD_BITS = 32
AWQ_BITS = 4
AWQ_FIELDS = WORD_BITS // AWQ_BITS
# Where each of a word's outputs lies. The word holds the four even ones, and then the four odd ones.
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def words_for(num_fields: int, bits: int) -> int:
    return -(-num_fields * bits // WORD_BITS)


def unpack_bits(packed: Tensor, bits: int, wanted: range) -> Tensor:
    """Give the `wanted` fields of each row, as bytes. A row is a stream of unsigned fields, lowest bits first."""
    # A period is the least number of fields that fills whole bytes.
    period_fields = 8 // math.gcd(8, bits)
    period_bytes = bits // math.gcd(8, bits)
    first_period, skipped = divmod(wanted.start, period_fields)
    end_period = -(-wanted.stop // period_fields)

    data = packed.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    data = data[:, first_period * period_bytes : end_period * period_bytes]
    periods = functional.pad(data, (0, -data.shape[1] % period_bytes)).unflatten(1, (-1, period_bytes))
    fields = []
    for index in range(period_fields):
        byte, shift = divmod(index * bits, 8)
        field = periods[..., byte] >> shift
        if shift + bits > 8:  # it goes on in the next byte
            field |= periods[..., byte + 1] << (8 - shift)
        fields.append(field & (2**bits - 1))
    return torch.stack(fields, -1).flatten(1)[:, skipped : skipped + len(wanted)]


def unpack_awq(packed: Tensor, wanted: range) -> Tensor:
    """Give the `wanted` outputs of AWQ's [inputs, words], as [outputs, inputs]."""
    first_word, skipped = divmod(wanted.start, AWQ_FIELDS)
    words = packed[:, first_word : words_for(wanted.stop, AWQ_BITS)].T.contiguous()
    shifts = torch.tensor(_AWQ_SHIFTS, dtype=torch.int32)
    fields: Tensor = (words[:, None] >> shifts[:, None]) & (2**AWQ_BITS - 1)
    return fields.flatten(0, 1)[skipped : skipped + len(wanted)]
