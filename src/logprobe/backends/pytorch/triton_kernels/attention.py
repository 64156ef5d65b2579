"""Paged attention. Keys and values go to the cache first, and one pass then runs over it.

Prefill and decode are one kernel. Its tiles of keys are anchored at absolute positions, and a
masked key changes nothing, so a token's result does not depend on which tokens attend beside it.

Each segment of the keys is summed from nothing, and the segments are merged in order. One program
does all that or, in a small step, each segment has its own and a second kernel merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logprobe.backends.pytorch.batch import BLOCK_TOKENS, SEGMENT_KEYS, TILE_FIELDS, Batch
from logprobe.backends.pytorch.triton_kernels.common import dot, launch, tanh
from logprobe.program.operations import Attend

_BLOCK, _FIELDS = tl.constexpr(BLOCK_TOKENS), tl.constexpr(TILE_FIELDS)
_SEGMENT = tl.constexpr(SEGMENT_KEYS)


def tile_rows(group: int, dtype: torch.dtype) -> int:
    """Chooses how many rows attend together.

    A row is one query head of one token. The heads of a group share their keys.
    """
    return max(16 if dtype == torch.float32 else 64, int(triton.next_power_of_2(group)))


def _lanes(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


@triton.jit
def _rotated(
    heads: tl.tensor,
    lane: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    row: tl.tensor,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    values = tl.load(heads + lane, live, 0.0)
    if angles is not None:
        low, turning = lane < PAIRS, lane < 2 * PAIRS
        partner = tl.load(heads + tl.where(low, lane + PAIRS, lane - PAIRS), live & turning, 0.0)
        at = angles + row * 2 * PAIRS + lane % PAIRS
        cosine, sine = tl.load(at, live, 0.0), tl.load(at + PAIRS, live, 0.0)
        turned = values * cosine + tl.where(low, -partner, partner) * sine
        values = tl.where(turning, turned, values)
    return values


@triton.jit(do_not_specialize=["rows"])
def _store(
    projected: tl.tensor, angles: tl.tensor, slots: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    values: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, STORES: tl.constexpr, VECTORS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates queries and keys, and writes keys and values to the cache.

    A program takes some of the batch's query heads and, while there are any, some key heads.
    """
    WIDTH: tl.constexpr = HEADS * (GROUP + 2 if STORES else GROUP) * SIZE
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    row, head = vector // (HEADS * GROUP), vector % (HEADS * GROUP)
    live = (row < rows) & (lane < SIZE)
    query = _rotated(projected + row * WIDTH + head * SIZE, lane, live, angles, row, PAIRS)
    tl.store(queries + vector * SIZE + lane, query.to(queries.dtype.element_ty), live)

    if STORES:
        row, head = vector // HEADS, vector % HEADS
        live = (row < rows) & (lane < SIZE)
        source = projected + row * WIDTH + (HEADS * GROUP + head) * SIZE
        key = _rotated(source, lane, live, angles, row, PAIRS)
        value = tl.load(source + HEADS * SIZE + lane, live, 0.0)
        # A masked key adds 0 times its value, which is only nothing if the value is finite. So one
        # that is not is stored as 0, and its key as NaN for the tokens that do see it.
        finite = tl.abs(value) < 1e38
        place = (tl.load(slots + row, row < rows, 0).to(tl.int64) * HEADS + head) * SIZE + lane
        tl.store(keys + place, tl.where(finite, key, float("nan")).to(keys.dtype.element_ty), live)
        tl.store(values + place, tl.where(finite, value, 0.0).to(values.dtype.element_ty), live)


@triton.jit
def _tile(
    tiles: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Gives each row's query, whether it has one, and its position; then the range of keys."""
    tile, row = tiles + tl.program_id(0) * _FIELDS, tl.arange(0, ROWS)
    first, count, position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    begin, end, token = position * 0, tl.load(tile + 3), row // GROUP
    if WINDOW != 0:
        begin = tl.maximum(position - WINDOW + 1, 0)
        end = tl.minimum(end, position + count + WINDOW - 1)
    query = ((first + token).to(tl.int64) * HEADS + tl.program_id(1)) * GROUP + row % GROUP
    return query, token < count, position + token, begin, end


@triton.jit
def _nothing_seen(
    sinks: tl.tensor, counts: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The peak and the total before any key. A sink, if it `counts`, is a key whose value is 0."""
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + tl.program_id(1) * GROUP + tl.arange(0, ROWS) % GROUP)
        peak, total = tl.where(counts, sink, peak), tl.where(counts, total + 1, total)
    return peak, total


@triton.jit
def _merged(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, own_peak: tl.tensor, own_total: tl.tensor,
    own_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Takes in a segment. If either side has seen no key, the other stays exactly as it is."""
    higher = tl.maximum(peak, own_peak)
    base = tl.where(higher == -float("inf"), 0.0, higher)
    earlier, own = tl.exp(peak - base), tl.exp(own_peak - base)
    merged = sums * earlier[:, None] + own_sums * own[:, None]
    return higher, total * earlier + own_total * own, merged


@triton.jit(do_not_specialize=["spread"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tiles: tl.tensor, tables: tl.tensor,
    sinks: tl.tensor, parts: tl.tensor, totals: tl.tensor, out: tl.tensor, spread: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    CAUSAL: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    own, asks, position, begin, end = _tile(tiles, HEADS, GROUP, WINDOW, ROWS)
    head, first = tl.program_id(1), begin // _SEGMENT + tl.program_id(2)
    if first * _SEGMENT >= end:
        return
    table, lane = tables + tl.load(tiles + tl.program_id(0) * _FIELDS + 4), tl.arange(0, LANES)
    live = lane < SIZE
    at, asking = own[:, None] * SIZE + lane[None, :], asks[:, None] & live[None, :]
    query = tl.load(queries + at, asking, 0.0)

    all_peak, all_total = _nothing_seen(sinks, spread == 1, GROUP, ROWS)
    all_sums = tl.full((ROWS, LANES), 0, tl.float32)
    for segment in range(first, tl.cdiv(end, _SEGMENT), spread):
        peak, total = _nothing_seen(None, False, GROUP, ROWS)
        sums = tl.full((ROWS, LANES), 0, tl.float32)
        lowest = tl.maximum(segment * _SEGMENT, begin // KEYS * KEYS)
        for start in range(lowest, tl.minimum(segment * _SEGMENT + _SEGMENT, end), KEYS):
            seen = start + tl.arange(0, KEYS)
            written = seen < end
            slot = tl.load(table + seen // _BLOCK, written, 0).to(tl.int64) * _BLOCK + seen % _BLOCK
            place = (slot * HEADS + head) * SIZE
            present = written[None, :] & live[:, None]
            key = tl.load(keys + place[None, :] + lane[:, None], present, 0.0)
            scores = dot(query, key, tl.full((ROWS, KEYS), 0, tl.float32)) * SCALE
            if CAP != 0:
                scores = CAP * tanh(scores / CAP)
            visible = written[None, :]
            age = position[:, None] - seen[None, :]
            if CAUSAL:
                visible = visible & (age >= 0)
            if WINDOW != 0:
                visible = visible & (tl.abs(age) < WINDOW)
            scores = tl.where(visible, scores, -float("inf"))

            higher = tl.maximum(peak, tl.max(scores, 1))
            base = tl.where(higher == -float("inf"), 0.0, higher)  # The window may not have begun.
            shrink, weights = tl.exp(peak - base), tl.exp(scores - base[:, None])
            value = tl.load(
                values + place[:, None] + lane[None, :], written[:, None] & live[None, :], 0.0
            )
            sums = dot(weights.to(value.dtype), value, sums * shrink[:, None])
            total = total * shrink + tl.sum(weights, 1)
            peak = higher
        all_peak, all_total, all_sums = _merged(all_peak, all_total, all_sums, peak, total, sums)

    if spread == 1:
        tl.store(out + at, (all_sums / all_total[:, None]).to(out.dtype.element_ty), asking)
    else:
        part = own * spread + first
        tl.store(totals + 2 * part, all_peak, asks)
        tl.store(totals + 2 * part + 1, all_total, asks)
        tl.store(parts + part[:, None] * SIZE + lane[None, :], all_sums, asking)


@triton.jit(do_not_specialize=["spread"])
def _merge(
    tiles: tl.tensor, sinks: tl.tensor, parts: tl.tensor, totals: tl.tensor, out: tl.tensor,
    spread: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    own, asks, _, begin, end = _tile(tiles, HEADS, GROUP, WINDOW, ROWS)
    lane = tl.program_id(2) * LANES + tl.arange(0, LANES)[None, :]
    asking = asks[:, None] & (lane < SIZE)
    peak, total = _nothing_seen(sinks, True, GROUP, ROWS)
    sums = tl.full((ROWS, LANES), 0, tl.float32)
    for segment in range(begin // _SEGMENT, tl.cdiv(end, _SEGMENT)):
        part = own * spread + segment
        own_peak = tl.load(totals + 2 * part, asks, 0.0)
        own_total = tl.load(totals + 2 * part + 1, asks, 1.0)
        own_sums = tl.load(parts + part[:, None] * SIZE + lane, asking, 0.0)
        peak, total, sums = _merged(peak, total, sums, own_peak, own_total, own_sums)
    result = (sums / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + own[:, None] * SIZE + lane, result, asking)


def store(
    projected: Tensor, angles: Tensor | None, cache: Tensor, batch: Batch, op: Attend
) -> Tensor:
    """Writes a batch's keys and values to the cache, and returns the rotated queries."""
    _, _, heads, size = cache.shape
    queries = cache.new_empty((len(projected), op.heads * size))
    vectors = max(1, 2048 // _lanes(size))
    launch(
        _store,
        (triton.cdiv(len(projected) * op.heads, vectors),),
        *(projected, angles, batch.slots, queries, cache[0], cache[1], len(projected)),
        HEADS=heads,
        GROUP=op.heads // heads,
        SIZE=size,
        PAIRS=0 if angles is None else angles.shape[1] // 2,
        STORES=op.stores,
        VECTORS=vectors,
        LANES=_lanes(size),
        num_warps=4,
    )
    return queries


def attend(
    queries: Tensor,
    cache: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    batch: Batch,
    op: Attend,
    causal: bool,
) -> None:
    (_, _, heads, size), spread = cache.shape, batch.spread
    lanes, group = _lanes(size), op.heads // heads
    shape = {"HEADS": heads, "GROUP": group, "SIZE": size, "WINDOW": op.window}
    shape["ROWS"] = tile_rows(group, cache.dtype)
    # These are given even if they go unused, so that the kernel is the same one.
    count = len(out) * op.heads * spread if spread > 1 else 1
    parts, totals = (out.new_empty((count, width), dtype=torch.float32) for width in (size, 2))
    launch(
        _attend,
        (len(batch.tiles), heads, spread),
        *(
            queries,
            cache[0],
            cache[1],
            batch.tiles,
            batch.tables,
            sinks,
            parts,
            totals,
            out,
            spread,
        ),
        **shape,
        LANES=lanes,
        SCALE=op.scale,
        CAP=op.soft_cap,
        CAUSAL=causal,
        KEYS=max(16, min(64, (16 << 10) // (lanes * cache.itemsize))),
        num_warps=4 if lanes <= 128 else 8,
        num_stages=3 if lanes <= 256 else 2,
    )
    if spread > 1:
        launch(
            _merge,
            (len(batch.tiles), heads, triton.cdiv(size, 32)),
            *(batch.tiles, sinks, parts, totals, out, spread),
            **shape,
            LANES=32,
            num_warps=4,
        )
