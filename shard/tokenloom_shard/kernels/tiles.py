"""How matmuls and attention are divided among a GPU's programs. The tiles have not been tuned on a card."""

import math
from typing import NamedTuple

LARGE_SHARED_BYTES = 160 * 2**10  # data-centre cards have more per block; others have 99 KiB or less
WIDE_COLUMNS = 128 * 128  # from here on, wide tiles fill the card too, and read the rows less often
WIDE_TILE_ROWS = 129  # from which other weights get those tiles too
FILLING_PROGRAMS = 128  # about one for each multiprocessor of a large card
LEAST_PART_INPUTS = 2048  # a shorter part would save less than the launch that sums the parts
ALIKE_FROM = 4096  # a longer side of a weight needs no other kernels, though a wide one needs some with fewer rows
PART_MULTIPLE = 128  # of every depth, and of every block of codes but a super-block, which a part may cut


class Tile(NamedTuple):
    """One program's share of a matmul. The fields are named as Triton's launch takes them."""

    ROWS: int
    COLUMNS: int
    UNROLL: int
    num_warps: int
    num_stages: int


# By the most rows that each is for. Few rows are bound by memory, and want many narrow tiles with deep pipelines.
TILES = {
    16: Tile(16, 32, 4, 4, 4),
    128: Tile(64, 32, 2, 4, 4),
    256: Tile(64, 128, 1, 4, 4),
    1024: Tile(128, 128, 1, 8, 3),
}
LARGEST_TILE = Tile(128, 256, 1, 8, 3)
MOST_ROWS_SIDE_BY_SIDE = max(TILES)  # with more, the rows fill the card, and one program takes all the parts


def choose_tile(rows: float, columns: int, has_room: bool) -> Tile:
    """Pick a matmul's tile. `has_room` says whether the largest fits a program's shared memory and registers."""
    for most, tile in TILES.items():
        if rows <= most:
            if most == 128 and columns >= WIDE_COLUMNS:
                return TILES[256]
            return tile
    return LARGEST_TILE if has_room else TILES[1024]


def inputs_per_part(inputs: int, columns: int) -> int | None:
    """Say where a narrow weight's inputs are cut, or None if they are not.

    The cut decides the bits of a result, so it must depend on nothing but the weight's shape.
    """
    programs = math.ceil(columns / TILES[16].COLUMNS)
    parts = min(math.ceil(FILLING_PROGRAMS / programs), inputs // LEAST_PART_INPUTS)
    if parts < 2:
        return None
    return math.ceil(inputs / (parts * PART_MULTIPLE)) * PART_MULTIPLE


def most_expert_tiles(choices: int, num_experts: int, tile_rows: int) -> int:
    """Give the tiles of rows that these choices can need. At worst, each chosen expert's last tile has one row."""
    chosen = min(choices, num_experts)
    return chosen + (choices - chosen) // tile_rows


def attention_rows(head_bytes: int, shared_bytes: int) -> int:
    """Give the query rows in a tile of attention: 64, or 32 if heads are too wide for the card's shared memory."""
    return 64 if 128 * head_bytes < shared_bytes else 32
