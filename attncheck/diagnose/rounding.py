"""Tests whether the errors are those of a precision class that the backend did not declare.

A wider class accepts small faults too, so conforming under it is not enough. For a class that rounds its operands,
the errors must follow those of operands rounded in that way. For the others they must look like noise.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from attncheck import ref
from attncheck.diagnose.evidence import Evidence, by_row
from attncheck.diagnose.fitting import Fit
from attncheck.inputs import Problem
from attncheck.tolerance import SIGMAS

_FOLLOWS = 0.5  # the least cosine between the errors and simulated ones; the rounding of P is not simulated
_MIN_ELEMENTS = 128  # in fewer, such a cosine can be chance
_MIN_SIDE = 8  # rows and channels that it takes to tell noise from a pattern
_PATTERN = 0.4  # a larger share of the squared error in one direction is a pattern
_ONE_DIRECTION = 0.8  # and with this share, there is little else
_FAR_BEYOND_FUSED = 4  # times its limit; then the rounding of the scores is nearly all of the budget that is met
_TYPICAL_SIGMAS = 0.01  # rounding shows in most elements; where the typical error is less, the others are strays
_CAST_BACK = ("out", "dq", "dk", "dv")
_CAST_STEPS = 2  # of half precision: the relative error that rounding the scores, P and the result leaves
_TF32_DROPPED_BITS = 13
_SCALE_AXES = ((0, 1, 2, 3), (1, 3), (3,))  # one scale for the tensor, for each head, or for each row
_E4M3_MAX, _INT8_MAX = 448, 127
_INT8_BLOCKS = (128, 64)  # queries and keys that share a scale in SageAttention


def _rounded(problem: Problem, names: tuple[str, ...], how: Callable[[Tensor], Tensor]) -> Problem:
    return problem.replace(**{name: how(x.float()) for name in names if (x := getattr(problem, name)) is not None})


def _through(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.to(dtype).to(x.dtype)


def _tf32(problem: Problem) -> Iterator[Problem]:
    for half_step in (0, 1 << _TF32_DROPPED_BITS - 1):  # truncated, or rounded to nearest

        def cut(x: Tensor, half_step: int = half_step) -> Tensor:
            return ((x.view(torch.int32) + half_step) >> _TF32_DROPPED_BITS << _TF32_DROPPED_BITS).view(torch.float32)

        yield _rounded(problem, ("q", "k", "v", "do"), cut)


def _scaled(to_code: Callable[[Tensor], Tensor], top: int, axes: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    def quantized(x: Tensor) -> Tensor:
        step = x.abs().amax(axes, keepdim=True).clamp(min=2.0**-60) / top
        return to_code(x / step) * step

    return quantized


def _e4m3(x: Tensor) -> Tensor:
    return x.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn).float()


def _fp8(problem: Problem) -> Iterator[Problem]:
    for how in (_e4m3, *(_scaled(_e4m3, _E4M3_MAX, axes) for axes in _SCALE_AXES)):
        yield _rounded(problem, ("q", "k", "v"), how)


def _in_blocks(x: Tensor, rows: int) -> Tensor:
    """Returns x rounded to int8, with a scale for each head's blocks of rows."""
    return torch.cat([_scaled(torch.round, _INT8_MAX, (1, 3))(block) for block in x.split(rows, 1)], 1)


def _int8(problem: Problem) -> Iterator[Problem]:
    for axes in _SCALE_AXES:
        yield _rounded(problem, ("q", "k"), _scaled(torch.round, _INT8_MAX, axes))
    q, k = problem.q.float(), problem.k.float()
    for centre in (0.0, k.mean(1, keepdim=True)):  # K's mean may be taken out first, which changes no weight
        yield problem.replace(q=_in_blocks(q, _INT8_BLOCKS[0]), k=_in_blocks(k - centre, _INT8_BLOCKS[1]) + centre)


# Extra, narrowest first: what it means, the problems it applies to, and its simulation if it has one.
_EXTRAS: dict[str, tuple[str, Callable[[Problem], bool], Callable[[Problem], Iterator[Problem]] | None]] = {
    "half_lse": ("an LSE that is rounded to half precision", lambda p: p.dtype != torch.float32, None),
    "half_sum": ("a denominator summed from half-precision terms", lambda p: p.dtype != torch.float32, None),
    "half_splits": ("partial results kept in half precision", lambda p: p.dtype != torch.float32, None),
    "half_grads": ("gradients accumulated in half precision", lambda p: p.dtype != torch.float32, None),
    "fast_tanh": ("an approximate tanh", lambda p: p.has_extra("fast_tanh"), None),
    "eager": ("scores, or a prescaled Q, rounded to the input dtype", lambda p: p.dtype != torch.float32, None),
    "tf32": ("float32 products done in TF32", lambda p: p.dtype == torch.float32, _tf32),
    "int8_scores": ("Q and K quantised to int8", lambda p: not p.fp8, _int8),
    "fp8": ("operands quantised to fp8", lambda p: not p.fp8, _fp8),
}
_ONLY_FOR = {"half_lse": ("lse",), "half_sum": ("lse",), "half_grads": ("dq", "dk", "dv")}


def undeclared_class(e: Evidence) -> Fit | None:
    name = e.targets[0]
    error = e.wrong[name].value - e.wrong[name].truth
    if error.numel() < _MIN_ELEMENTS or not error.isfinite().all():
        return None
    problem = e.problem if e.backward else e.problem.replace(do=None)
    noisy = _looks_like_noise(e, name, error)
    for extra, (meaning, applies, simulations) in _EXTRAS.items():
        if getattr(e.precision, extra) or not applies(problem) or name not in _ONLY_FOR.get(extra, (name,)):
            continue
        if not (noisy if simulations is None else any(_follows(e, name, error, p) for p in simulations(problem))):
            continue
        precision = e.precision.replace(**{extra: True})
        bounded = e.expected.bound(name, precision)[e.excess[name] > 1].isfinite().all()
        if bounded and all(e.rule.passes(n, c.got, e.expected, precision) for n, c in e.wrong.items()):
            # Noise alone does not tell which step was rounded.
            seen = f"the rounding of {meaning}" if simulations else "rounding noise beyond the declared class"
            text = f'matches {seen}; if that is meant, precision="{precision}" makes it conform'
            text += "" if simulations else f" (it allows {meaning})"
            return Fit("precision", text, 0.0)
    return None


def half_cast(e: Evidence) -> Fit | None:
    """Returns the cause of float32 results that hold only half-precision numbers. fp16 has as many digits as TF32."""
    name = e.targets[0]
    if e.problem.dtype != torch.float32 or name not in _CAST_BACK:
        return None
    judged = e.expected.judged(name)
    got = torch.where(judged, e.wrong[name].value, 0)
    for dtype in (torch.bfloat16, torch.float16):
        if got.count_nonzero() >= _MIN_SIDE and torch.equal(_through(dtype, got), got):
            problem = e.problem if e.backward else e.problem.replace(do=None)
            cast = _rounded(problem, ("q", "k", "v", "do"), partial(_through, dtype))
            truth = torch.where(judged, ref.truth(cast).tensors()[name], 0)
            if (got - truth).norm() <= _CAST_STEPS * torch.finfo(dtype).eps * truth.norm():
                text = f"matches attention in {str(dtype).removeprefix('torch.')}: float32 is cast to that, and back"
                return Fit("half_cast", text, 0.0)
    return None


def half_precision_dots(e: Evidence) -> Fit | None:
    """Returns the cause of errors that are within the budget for rounded scores, but over twice PyTorch's."""
    figures = [e.wrong[name].figures for name in e.targets]
    is_of_scores = all(f["sigmas"] <= SIGMAS and f["fused_sigmas"] > _FAR_BEYOND_FUSED * SIGMAS for f in figures)
    precision = e.precision.replace(half_dots=True)
    if not is_of_scores or not all(e.rule.passes(n, c.got, e.expected, precision) for n, c in e.wrong.items()):
        return None
    if any(e.wrong[n].in_sigmas(e.precision)[e.expected.judged(n)].median() < _TYPICAL_SIGMAS for n in e.targets):
        return None
    text = "matches scores that are rounded more than PyTorch's, as when q · k is summed in half precision"
    return Fit("precision", f'{text}; if that is meant, precision="{precision}" makes it conform', 0.0)


def _follows(e: Evidence, name: str, error: Tensor, rounded: Problem) -> bool:
    simulated = torch.where(e.expected.judged(name), ref.truth(rounded).tensors()[name] - e.wrong[name].truth, 0)
    sigma = e.expected.budget(e.precision).sigma.tensors()[name]
    truth = e.wrong[name].truth
    # Truncation shrinks every value a little, and so do many faults. Only the rest of the error tells them apart.
    along = (torch.ones_like(truth) if name == "lse" else truth) / sigma
    a, b = (_across(x / sigma, along).flatten() for x in (error, simulated))
    if (
        name in ("out", "dq", "dk", "dv")
        and error.shape[1] > 1
        and _strongest_share(a.view(error.shape)) > _ONE_DIRECTION
    ):
        return False  # as when one key has the wrong weight; two such errors can line up by chance
    return bool(a @ b > _FOLLOWS * a.norm() * b.norm()) and _FOLLOWS**2 < float(a.norm() / b.norm()) < _FOLLOWS**-2


def _across(x: Tensor, direction: Tensor) -> Tensor:
    """Returns x without its part along the direction, over the last axis."""
    share = (x * direction).sum(-1, keepdim=True) / direction.square().sum(-1, keepdim=True)
    return x - share.nan_to_num(0) * direction


def _looks_like_noise(e: Evidence, name: str, error: Tensor) -> bool:
    """Returns whether the errors reach most rows and share no direction, be it the truth's or another."""
    error, truth = by_row(name, error), by_row(name, e.wrong[name].truth)
    if error.ndim != 4:
        return False
    excess = by_row(name, e.excess[name]).amax(-1)[(truth != 0).any(-1)]
    if len(excess) < _MIN_SIDE or not excess.median() > excess.max() / 16:
        return False
    energy = error.square().sum()
    if (error * truth).sum() ** 2 > _PATTERN * energy * truth.square().sum():
        return False
    if name == "lse":
        return bool(error.sum() ** 2 < _PATTERN * energy * len(excess))
    return min(error.shape[1], error.shape[3]) >= _MIN_SIDE and _strongest_share(error) < _PATTERN


def _strongest_share(error: Tensor) -> float:
    """Returns the share of the squared error (B, S, H, D) that lies in one direction of each head's channels."""
    if not error.isfinite().all():  # as errors in σ are where a huge input leaves no budget
        return 1.0
    return float(torch.linalg.matrix_norm(error.transpose(1, 2), 2).square().sum() / error.square().sum())
