"""Trivial answers. Where one of them would pass, a pass proves nothing."""

import torch
from torch import Tensor

from attncheck.attention.formats.floats import FloatFormat
from attncheck.expected import Expected


def is_wrong(decoy: Tensor, expected: Expected) -> bool:
    """Returns False for a decoy so near the truth that the output dtype cannot tell them apart."""
    problem = expected.problem
    distance = (decoy - expected.truth.out).masked_fill(~expected.judged("out"), 0).abs().max()
    return bool(distance > 2 * FloatFormat(problem.out_dtype).unit * problem.v.abs().max())


def mean_of_v(expected: Expected) -> Tensor:
    """Returns the mean of V, shaped like the output, with zeros in rows that see no key."""
    problem = expected.problem
    if problem.kv_lens is None:
        mean = problem.v.mean(1, keepdim=True, dtype=torch.float64)
    else:
        used = problem.used_keys()[..., None, None]
        mean = problem.v.where(used, 0).sum(1, keepdim=True, dtype=torch.float64) / used.sum(1, True).clamp(min=1)
    return mean.repeat_interleave(problem.group, 2) * expected.has_keys.transpose(1, 2)[..., None]
