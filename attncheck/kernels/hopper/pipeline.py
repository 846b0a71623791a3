"""What the three kernels of the hopper path share: their jobs, the rings that carry tiles, and the loading warp.

A program stays on its multiprocessor for many jobs. In a job, each of its teams, a warpgroup, owns 64 rows: queries in
the forward and dQ kernels, and keys in the dK and dV kernel. The other side's tiles stream past all the teams. While
one team computes exponentials, another has the tensor cores.
"""

from typing import Any, NamedTuple, TypeAlias

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

ROWS = gl.constexpr(64)  # of one team
Source: TypeAlias = tma.tensor_descriptor
Shared: TypeAlias = gl.shared_memory_descriptor


class Shape(NamedTuple):
    """Describes a call. Query i sees the keys up to i + reach, and so at least the first."""

    jobs: Any
    tiles: Any  # jobs for each head
    heads: Any  # of the owned side
    group: Any
    q_len: Any
    kv_len: Any
    reach: Any
    scale: Any


class Job(NamedTuple):
    batch: Any
    head: Any
    row: Any  # the first that it owns
    first: Any  # the tiles that it streams, for each head of the other side
    stop: Any


class Ring(NamedTuple):
    """Tiles in shared memory. The nth to be loaded goes to slot n modulo their number."""

    tiles: Any
    filled: Any
    freed: Any


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _new_ring(source: Source, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    tiles = gl.allocate_shared_memory(source.dtype, [SLOTS] + source.block_type.shape, source.layout)  # noqa: RUF005
    return Ring(tiles, new_barriers(SLOTS, 1), new_barriers(SLOTS, READERS))


@gluon.jit
def _place(ring: Ring, n: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the nth tile's slot, and the parity of its lap round the ring. Unsigned division is the cheaper."""
    slots: gl.constexpr = ring.tiles.shape[0]
    n = n.to(gl.uint32)
    return (n % slots).to(gl.int32), (n // slots % 2).to(gl.int32)


@gluon.jit
def _put(ring: Ring, n: gl.tensor, source: Source, at: gl.tuple) -> None:
    slot, lap = _place(ring, n)
    mbarrier.wait(ring.freed.index(slot), lap ^ 1)  # a new barrier lets the first lap through
    mbarrier.expect(ring.filled.index(slot), source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, at, ring.filled.index(slot), ring.tiles.index(slot))


@gluon.jit
def take(ring: Ring, n: gl.tensor) -> Shared:
    """Waits for the nth tile. The assembler moves no later wait for a product above this loop."""
    slot, lap = _place(ring, n)
    mbarrier.wait(ring.filled.index(slot), lap)
    tile = ring.tiles.index(slot)
    return tile.reshape([tile.shape[2], tile.shape[3]]) if len(tile.shape) == 4 else tile


@gluon.jit
def free(ring: Ring, n: gl.tensor, COUNT: gl.constexpr) -> None:
    """Gives back COUNT tiles from the nth on. One thread signals for its team, so it waits for the others first."""
    gl.thread_barrier()
    for later in gl.static_range(COUNT):
        mbarrier.arrive(ring.freed.index(_place(ring, n + later)[0]))


@gluon.jit
def job_count(shape: Shape) -> gl.tensor:
    """Returns the number of this program's jobs. Programs take pairs of jobs in turn."""
    left, lap = shape.jobs - 2 * gl.program_id(0), 2 * gl.num_programs(0)
    return left // lap * 2 + gl.minimum(left % lap, 2)


@gluon.jit
def job_at(number: gl.tensor, shape: Shape, cfg: gl.constexpr) -> Job:
    """Returns a job of this program. A pair is a late and an early tile, so that causal pairs all take as long."""
    index = (number // 2 * gl.num_programs(0) + gl.program_id(0)) * 2 + number % 2
    place, sequence = index % shape.tiles, index // shape.tiles
    place = gl.where(sequence % 2 == 0, place, shape.tiles - 1 - place)  # so that two middle tiles make a pair
    row = gl.where(place % 2 == 0, shape.tiles - 1 - place // 2, place // 2) * (cfg.teams * ROWS)
    if cfg.owns_keys:
        stop = gl.cdiv(shape.q_len, cfg.step)
        first = gl.minimum(gl.maximum(row - shape.reach, 0) // cfg.step, stop)
    else:
        stop = gl.cdiv(gl.minimum(row + cfg.teams * ROWS + shape.reach, shape.kv_len), cfg.step)
        first = gl.to_tensor(0)
    return Job(sequence // shape.heads, sequence % shape.heads, row, first, stop)


@gluon.jit
def stats_at(batch: gl.tensor, head: gl.tensor, heads: gl.tensor, shape: Shape, cfg: gl.constexpr) -> tuple[Any, Any]:
    """Returns where a query head's shifts and its Δ start. Each run of them is padded to whole jobs."""
    padded = gl.cdiv(shape.q_len, cfg.teams * ROWS) * (cfg.teams * ROWS)
    start = (batch * heads + head) * 2 * padded
    return start, start + padded


@gluon.jit
def _load_tiles(rings: gl.tuple, owned: gl.tuple, streamed: gl.tuple, shape: Shape, cfg: gl.constexpr) -> None:
    """Is the loading warp. It fills the first ring with the teams' own rows, and the others with what streams."""
    n = gl.to_tensor(0)
    for number in range(job_count(shape)):
        job = job_at(number, shape, cfg)
        for team in range(cfg.teams):
            for each in gl.static_range(len(owned)):
                at = [job.batch, job.head, job.row + team * ROWS, 0]
                _put(rings[0], (number * cfg.teams + team) * len(owned) + each, owned[each], at)
        for member in range(shape.group if cfg.owns_keys else 1):
            head = job.head * shape.group + member if cfg.owns_keys else job.head // shape.group
            for step in range(job.first, job.stop):
                for each in gl.static_range(2):
                    _put(rings[1], n + each, streamed[each], [job.batch, head, step * cfg.step, 0])
                    if cfg.owns_keys:
                        start = stats_at(job.batch, head, shape.heads * shape.group, shape, cfg)[each]
                        _put(rings[2], n + each, streamed[2], [start + step * cfg.step])
                n += 2


@gluon.jit
def _team(work: gl.constexpr, team: gl.constexpr, arguments: gl.tuple, cfg: gl.constexpr) -> None:
    work(team, *arguments, cfg)


@gluon.jit
def run_teams(
    work: gl.constexpr, owned: gl.tuple, streamed: gl.tuple, more: gl.tuple, shape: Shape, cfg: gl.constexpr
) -> None:
    """Starts the loading warp, and calls `work(team, rings, more, shape, cfg)` in each team.

    The teams get the registers that the loading warp can spare.
    """
    own = _new_ring(owned[0], cfg.teams * len(owned) * cfg.depth, 1)
    other = _new_ring(streamed[0], cfg.slots, cfg.teams)
    rings: gl.tuple = own, other
    if cfg.owns_keys:
        rings = own, other, _new_ring(streamed[2], cfg.slots, cfg.teams)
    common = rings, more, shape
    if cfg.teams == 2:
        gl.warp_specialize(
            [
                (_team, (work, 0, common, cfg)),
                (_team, (work, 1, common, cfg)),
                (_load_tiles, (rings, owned, streamed, shape, cfg)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_team, (work, 0, common, cfg)),
                (_team, (work, 1, common, cfg)),
                (_team, (work, 2, common, cfg)),
                (_load_tiles, (rings, owned, streamed, shape, cfg)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
