"""Reads from a kernel which keys it used.

With Q = 0 every visible key has the same weight. If V is an identity block over some keys and zero elsewhere, an output
element is not zero exactly where that key was used. The block slides along the keys. One-hot dO reads the backward's
mask from dV in the same way.
"""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from attncheck.attention.formats.floats import spread
from attncheck.checks.trial import Trial
from attncheck.inputs import Call, Outputs, Problem, gather

_AMPLITUDE = 7.0  # exact in both fp8 formats, and the top code of an int4 cache
_MAX_INTERPRETED_CALLS = 8


def seed_generators(seed: int) -> None:
    """Seeds every generator from which a kernel might take its dropout seed."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _identity_block(like: Tensor, first: int) -> Tensor:
    """Returns a tensor like the given (B, S, H, D) that is 1 where position == first + channel."""
    position, channel = (torch.arange(like.shape[axis], device=like.device) for axis in (1, 3))
    return (position[:, None, None] == first + channel).to(like.dtype).expand_as(like)


def probe_problem(problem: Problem, first_key: int, first_query: int = 0) -> Problem:
    """Returns the probe of one block of keys. It hides the same keys, and no visible key's weight can underflow."""
    v = _identity_block(problem.v, first_key) * _AMPLITUDE
    return problem.with_values(v if problem.descales is None else v * spread(problem.descales[2], v)).replace(
        q=torch.zeros_like(problem.q),
        do=None if problem.do is None else _identity_block(problem.do, first_query),
        independent_rows=False,
        **{option.name: option.neutral() for option in problem.options},
    )


def forward_only(trial: Trial, call: Call, problem: Problem) -> Outputs:
    """Returns the output of a call that may have asked for gradients, without running its backward."""
    outputs = trial.execute(call, backward=False)
    return gather(outputs, call.replace(**{name: x.detach() for name, x in call.tensors().items()}), problem)


def _by_key(out: Tensor, problem: Problem, first_key: int) -> Tensor:
    return out.transpose(1, 2)[..., : problem.shape[3] - first_key]


def used_keys(out: Tensor, problem: Problem, first_key: int) -> Tensor:
    """Returns which keys of its block a probe's output shows, as bool (B, H, Sq, keys in the block)."""
    return _by_key(out, problem, first_key) != 0


def block_starts(problem: Problem) -> range:
    return range(0, problem.shape[3], problem.v.shape[-1])


def probe_outputs(
    trial: Trial, starts: Sequence[int] | None = None, *, seed: int | None = None, gradients: bool = False
) -> Iterator[Tensor]:
    """Yields what each key gave to each row, (B, H, Sq, keys), for the blocks at `starts` or by default all."""
    for first in block_starts(trial.problem) if starts is None else starts:
        problem = probe_problem(trial.problem, first)
        call = trial.store(problem, gradients=gradients)
        if seed is not None:
            seed_generators(seed)
        yield _by_key(forward_only(trial, call, problem).out, problem, first)


def sample_keys(trial: Trial, calls: int) -> tuple[list[int], Tensor]:
    """Returns the keys that this many calls can read back, and what each gave to each row, (B, H, Sq, keys).

    Their blocks are evenly spread, with the first and the last among them.
    """
    problem = trial.problem
    starts = list(block_starts(problem))
    calls = min(calls, _MAX_INTERPRETED_CALLS) if trial.backend.interpreted else calls
    if len(starts) > calls:
        starts = [starts[i * (len(starts) - 1) // (calls - 1)] for i in range(calls)]
    keys = [key for first in starts for key in range(first, min(first + problem.v.shape[-1], problem.shape[3]))]
    return keys, torch.cat(list(probe_outputs(trial, starts)), -1)


def read_mask(trial: Trial, *, seed: int | None = None, gradients: bool = False) -> Tensor:
    """Returns the keys that reached each row's output, as bool (B, H, Sq, Sk)."""
    return torch.cat([block != 0 for block in probe_outputs(trial, seed=seed, gradients=gradients)], -1)
