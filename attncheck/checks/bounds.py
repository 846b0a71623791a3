"""`bounds`: the kernel reads nothing but its inputs, and writes nothing but its outputs."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attncheck.attention.tensors import bits
from attncheck.checks.trial import Outcome, Trial, first_failure, same_bits
from attncheck.inputs import Call, Problem, gather
from attncheck.inputs.append import new_keys
from attncheck.inputs.layouts import FILLER
from attncheck.inputs.storage import with_batch_axis

_ALL_ONES = 0xFF  # bytes of this read as NaN in every float format
_BLOCKS_OF_A_SIZE = 6
_IN_PLACE_SHARE = 0.5  # of an input's elements; a stray store changes fewer


def bounds(trial: Trial) -> Outcome:
    """Tries both an inference and a training call, since they often take different paths."""
    return first_failure(
        _guarded(trial, gradients) for gradients in (False, True) if not gradients or trial.has_gradients
    )


def _guarded(trial: Trial, gradients: bool) -> Outcome:
    usual = trial.training_outputs if gradients else trial.inference_outputs
    unused = math.nan if trial.backend.nan_in_unused_slots else -FILLER
    call = trial.store(gradients=gradients, guarded=True, unused=unused)
    watched = [*call.tensors().items(), *(("the memory around an input", x) for x in call.buffers)]
    before = [x.detach().clone() for _, x in watched]

    neighbours = _poison_free_blocks(call)
    with _poisoned_allocations():
        outputs = trial.execute(call)
    if neighbours and not torch.stack([(block == _ALL_ONES).all() for block in neighbours]).all():
        return Outcome("fail", "the call wrote outside the memory that it allocated")
    got = gather(outputs, call, trial.problem)
    if call.out_buffer is not None:  # the kernel is meant to write this
        got.out = got.out.clone()
        call.out_buffer.fill_(math.nan)
    if call.k_new is not None:
        _undo_append(call, trial.problem, unused)
    for (name, x), original in zip(watched, before, strict=True):
        if not same_bits(x, original):
            is_in_place = (bits(x) != bits(original)).float().mean() > _IN_PLACE_SHARE
            return Outcome("fail", f"the call overwrote {name}", code="in_place" if is_in_place else "")
    context = "with NaN around the inputs and in recycled memory"
    return trial.agrees(got, usual, context)


def _undo_append(call: Call, problem: Problem, unused: float) -> None:
    """Puts back what the slots of the new keys held, since the kernel is meant to write those."""
    written = call.rows[1].only(new_keys(problem)).taken()
    for name in "kv":
        with_batch_axis(name, call)[written] = unused


def _poison_free_blocks(call: Call) -> list[torch.Tensor]:
    """Leaves the GPU's caching allocator free blocks of NaN, of each size that a kernel may want.

    Returns the blocks between them, in which a write past the end of the kernel's own allocations lands.
    """
    if call.q.device.type != "cuda":
        return []
    rows = math.prod(call.q.shape[:-1])
    counts = {call.q.numel(), call.k.numel(), call.v.numel(), rows * call.v.shape[-1], rows}
    sizes = [count * width for count in counts for width in (2, 4) for _ in range(_BLOCKS_OF_A_SIZE)]
    return [torch.full((size,), _ALL_ONES, dtype=torch.uint8, device=call.q.device) for size in sizes][1::2]


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    # This makes `torch.empty` fill with NaN. Since it only warns, torch chooses the same kernels as without it.
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
