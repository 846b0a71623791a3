"""Each element's rounding budget σ: the size of the error that legitimate rounding gives there.

Every rounding that the precision class allows is an independent error whose standard deviation is taken as its
largest value. Variances are carried through the equations in `ref.py`, to first order, in float32. docs/verdict.md
derives each term. Shapes are those of `ref.py`; `var_x` is a variance and `rel_x` a relative variance.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attncheck import ref
from attncheck.attention.block import Block
from attncheck.attention.formats.floats import FloatFormat
from attncheck.attention.option import Additive
from attncheck.attention.problem import Outputs, Problem
from attncheck.attention.units import DOT32, U32, Units
from attncheck.budget.near_duplicates import NearDuplicates, alone, find_near_duplicates
from attncheck.budget.precision import Precision
from attncheck.ref import per_kv_head

FLOOR = 2.0**-50  # the smallest σ: covers flush-to-zero, and keeps variances within float32's range
DOT8 = 2.0**-11  # a dot product on fp8 tensor cores, which cut each of 32 products to 13 fraction bits of the largest
TF32 = 2.0**-10  # 10 fraction bits, truncated rather than rounded
FAST_TANH = 2.0**-11  # the relative error of PTX's tanh.approx
INT8 = 1 / 254  # half a step of 127, relative to the largest magnitude
SPLITS = 4  # parts in which `half_splits` is modelled; more parts are smaller and add up to no more
GRADIENT_TILE = 32  # `half_grads`: the running sum is rounded after this many rows
ACCUMULATOR_TILE = 16  # `half_acc`: a tensor core adds this many keys to the running output at a time
STALLING_UNITS = 8  # `half_acc`: a step that adds no more than this many units of the total may be lost whole
ROUNDINGS_PER_BUDGET = 4  # σ is the largest error of one rounding, about twice the typical one


def units_of(problem: Problem, precision: Precision) -> Units:
    inside = problem.quantize or (torch.float8_e4m3fn if precision.fp8 and not problem.fp8 else None)
    product, result = FloatFormat(inside or problem.dtype), FloatFormat(problem.out_dtype)
    p, out = product.unit, result.unit
    operand = p if inside else 0.0
    if precision.tf32 and problem.dtype == torch.float32:
        p = operand = TF32
    dot = DOT8 if product.is_fp8 else DOT32
    score = max(dot, out) if precision.eager else dot
    p_tiny = product.tiny / product.p_gain
    return Units(
        p=p,
        p_tiny=p_tiny,
        ds_tiny=p_tiny / (min(abs(problem.softmax_scale), 1) or 1),
        out=out,
        out_tiny=result.tiny,
        dot=dot,
        score=score,
        operand=operand,
        tanh=max(score, FAST_TANH) if precision.fast_tanh else score,
        total=U32 * (16 + max(problem.shape[2:]) / 16),
        denominator=p if precision.eager or precision.half_sum else 0.0,
        lse=max(score, out) if precision.half_lse else score,
    )


@dataclass
class Budget:
    sigma: Outputs
    # bool (B, H, Sq): rows whose scores are uncertain by more than 1. Rounding is no small perturbation there, so σ
    # gives only the order of the error, and no bound, for whatever those rows touch.
    unbounded_rows: Tensor

    @cached_property
    def any_unbounded(self) -> bool:
        return bool(self.unbounded_rows.any())


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _underflow(x: Tensor, tiny: Tensor | float) -> Tensor:
    """Returns the variance of underflow, which loses half a subnormal step and never more than the value."""
    return x.abs().clamp_(max=tiny).square_()


def accumulations(precision: Precision, rows: int, heads: int = 1) -> float:
    """Returns the factor by which `half_grads` multiplies a variance. Every head has at least one tile."""
    roundings = heads * math.ceil(rows / GRADIENT_TILE) if precision.half_grads else 1
    return max(1.0, roundings / ROUNDINGS_PER_BUDGET)


def rotation_variance(problem: Problem, name: str) -> Tensor:
    """Returns the variance that the kernel's own RoPE leaves in "q" or "k", shaped like that."""
    x, number_format = getattr(problem, name), FloatFormat(problem.dtype)
    if problem.rotary is None:
        return torch.zeros_like(x, dtype=torch.float32)
    squares = problem.rotary.rounded_squares(name, x).float()
    return number_format.unit**2 * squares + number_format.tiny**2 * (squares > 0)


@ref.true_float32()
def near_duplicates_of(
    problem: Problem, precision: Precision, q: Tensor, k: Tensor, v: Tensor, do: Tensor | None
) -> tuple[NearDuplicates, NearDuplicates]:
    """Returns the near-duplicate keys and the near-duplicate queries, from the float64 `ref.operands`."""
    partner = q[..., :0] if do is None else do
    if problem.independent_rows or not math.prod(problem.shape):
        return alone(k, v), alone(q, partner)
    # Probabilities round alike while their scores differ by a few of their own steps. A rounded or prescaled
    # operand errs alike for a whole cluster of rows, hence the wider tolerances.
    units = units_of(problem, precision)
    tolerances = [min(0.25, 16 * max(units.p, 2.0**-11))]
    if precision.eager or units.operand or precision.int8_scores or problem.rotary:
        tolerances += [0.25, 1.0]
    scale, group = abs(problem.softmax_scale), problem.group
    typical_query = q.square().mean(-2, keepdim=True).unflatten(1, (-1, group)).mean(2).sqrt()
    keys = find_near_duplicates(k, v, scale * typical_query, tolerances, q.shape[2])
    if do is None:
        return keys, alone(q, partner)
    key_spread = k.std(-2, correction=0, keepdim=True).repeat_interleave(group, 1)
    return keys, find_near_duplicates(q, do, scale * key_spread, tolerances, k.shape[2])


class _ProductNoise:
    """The variance of a sum of products Σ a·x with noisy a: the larger of independent errors and same-signed ones."""

    def __init__(self, like: Tensor) -> None:
        self.independent, self.same_signed = torch.zeros_like(like), torch.zeros_like(like)

    def add(self, at: tuple[slice, ...], a: Tensor, var_a: Tensor, x: Tensor, x_squares: Tensor) -> None:
        self.independent[at] += per_kv_head(var_a, x_squares)
        self.same_signed[at] += per_kv_head(var_a.sqrt().copysign_(a), x)

    def variance(self, at: tuple[slice, ...] = ()) -> Tensor:
        return torch.maximum(self.independent[at], self.same_signed[at].square())


@dataclass
class _ForwardNoise:
    """What the backward needs from one block's forward, in float32."""

    p: Tensor
    pz: Tensor
    lse: Tensor  # 0 in rows with no key
    slope: Tensor | None  # of the modifiers that bend the scores
    var_slope: Tensor | None
    var_score: Tensor
    rel_row: Tensor  # of the factor that all of a row's probabilities share
    rel_p: Tensor
    var_pz: Tensor
    var_out: Tensor


class _Model:
    """Walks the blocks of one problem, and gathers the variance of every result."""

    def __init__(self, problem: Problem, precision: Precision) -> None:
        self.problem, self.precision, self.units = problem, precision, units_of(problem, precision)
        self.scale = problem.softmax_scale
        self.q64, self.k64, self.v64, self.do64 = ref.operands(problem, torch.float64)
        self.q, self.k, self.v = self.q64.float(), self.k64.float(), self.v64.float()
        self.q_squares, self.k_squares = self.q.square(), self.k.square()
        self.keys, self.queries = near_duplicates_of(problem, precision, self.q64, self.k64, self.v64, self.do64)
        self.var_rotated = None
        if problem.rotary is not None:
            self.var_rotated = [rotation_variance(problem, name).transpose(1, 2) for name in "qk"]

        batch, heads, q_len, kv_len = problem.shape
        zeros = self.q.new_zeros
        self.var_out, self.var_lse = zeros(batch, heads, q_len, self.v.shape[-1]), zeros(batch, heads, q_len)
        self.unbounded_rows = zeros((batch, heads, q_len), dtype=torch.bool)
        self.out = _ProductNoise(self.var_out)
        if self.do64 is not None:
            self.do = self.do64.float()
            self.dq, self.var_dq = _ProductNoise(self.q), torch.zeros_like(self.q)
            # For each query head: kernels may round every head's dK and dV before they add up a group.
            self.head_dk, self.head_dv = (zeros(batch, heads, kv_len, x.shape[-1]) for x in (self.k, self.v))
            self.dk, self.dk_from_delta = _ProductNoise(self.head_dk), _ProductNoise(self.head_dk)
            self.dv = _ProductNoise(self.head_dv)
            self.dbias = zeros(problem.bias.shape) if problem.bias is not None and problem.bias_grad else None
            self.dsinks = zeros(heads)

    def _over_near_duplicates(self, block: Block, x: Tensor) -> Tensor:
        """Returns the variance of a row's sum of errors with variances x, in which near-duplicate keys err together."""
        count = self.keys.count
        return _row_sum(x) if count is None else per_kv_head(x, count[block.at_keys])

    def _rounded_parts(self, a: Tensor, x: Tensor) -> Tensor | float:
        """Returns the variance that `half_splits` adds to a product over the keys."""
        if not self.precision.half_splits:
            return 0.0
        size = -(-a.shape[-1] // SPLITS)
        return sum(
            self.units.stored(per_kv_head(*part)) for part in zip(a.split(size, -1), x.split(size, -2), strict=True)
        )

    def _half_accumulator(self, pz: Tensor, v: Tensor, out: Tensor) -> Tensor | float:
        """Returns the variance that `half_acc` adds to the output."""
        if not self.precision.half_acc:
            return 0.0
        unit, steps = self.units.out, math.ceil(pz.shape[-1] / ACCUMULATOR_TILE)
        # The running sum is as large as the result, as a random walk of its terms, or as a part that later cancels.
        size = -(-pz.shape[-1] // SPLITS)
        parts = torch.stack([per_kv_head(*part) for part in zip(pz.split(size, -1), v.split(size, -2), strict=True)])
        running = out.square() + per_kv_head(pz.square(), v.square()) + parts.square().amax(0)
        small = per_kv_head(pz * (ACCUMULATOR_TILE * pz <= STALLING_UNITS * unit), v)
        stalled = small.square().minimum((steps * unit) ** 2 * running)
        return (steps * unit**2 * running + stalled) / ROUNDINGS_PER_BUDGET

    def _score_noise(self, block: Block, exact: ref.Exact) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the variance of a score and, where modifiers bend it, their slope and that slope's variance."""
        problem, units = self.problem, self.units
        q_squares, k_squares = self.q_squares[block.at_rows] * self.scale**2, self.k_squares[block.at_keys]
        # Each product of the dot is rounded, and so is the sum.
        var = per_kv_head(q_squares, k_squares.mT).add_(exact.raw.float().square())
        var *= units.score**2 + units.operand**2
        if self.var_rotated is not None:
            var_q, var_k = self.var_rotated[0][block.at_rows] * self.scale**2, self.var_rotated[1][block.at_keys]
            var += per_kv_head(var_q, k_squares.mT) + per_kv_head(q_squares, var_k.mT)
        if self.precision.int8_scores:  # an absolute step, set by the largest element of the head
            top_q, top_k = (x[block.batch].amax((2, 3), keepdim=True) for x in (self.q_squares, self.k_squares))
            from_k = _row_sum(q_squares) * top_k.repeat_interleave(problem.group, 1)
            from_q = self.scale**2 * top_q * _row_sum(k_squares).mT.repeat_interleave(problem.group, 1)
            var += INT8**2 * (from_q + from_k)

        slope = var_slope = None
        for modifier, step in exact.steps:
            if modifier.bends_scores:
                own_slope = modifier.slope(block, step).float()
                own_var = modifier.slope_variance(block, step, units, var)
                var *= own_slope.square()
                if slope is None or var_slope is None:
                    slope, var_slope = own_slope, own_var
                else:
                    slope, var_slope = slope * own_slope, var_slope * own_slope.square() + slope.square() * own_var
            if (added := modifier.variance(block, step, units)) is not None:
                var += added
        if any(isinstance(modifier, Additive) for modifier in problem.modifiers):
            scores = exact.scores.float().nan_to_num_(neginf=0)  # the added terms are rounded, and so is the sum
            var += units.score**2 * (scores.square() + (scores - exact.bent.float()).square())
        # A key that has no weight adds no error, however large its score: masks made of finite numbers have such keys.
        return var.masked_fill_(exact.p == 0, 0), slope, var_slope

    def forward(self, block: Block, exact: ref.Exact) -> _ForwardNoise:
        units, at = self.units, block.at_rows
        var_score, slope, var_slope = self._score_noise(block, exact)
        p, lse = exact.p.float(), exact.lse.float().nan_to_num_(neginf=0)
        pz = p if exact.z is None else exact.pz.float()

        # A row shares the errors of its denominator: the sum itself, exp(-L), and the scores that make it up.
        rel_row = units.total**2 + (DOT32 * lse).square() + self._over_near_duplicates(block, p.square() * var_score)
        rel_p = var_score + (rel_row + units.p**2 + units.operand**2)
        rounded = pz.square().mul_(rel_p)
        var_pz = var_weights = rounded + _underflow(pz, units.p_tiny)
        if not self.precision.eager:  # a fused forward rounds exp(S - max), which underflows later than P
            var_weights = rounded + _underflow(pz, units.p_tiny * p.amax(-1, keepdim=True) / (1 - self.problem.dropout))

        v = self.v[block.at_keys]
        self.out.add(at, pz, var_weights, v, self.keys.second[block.at_keys])
        var_out = self.out.variance(at) + units.stored(exact.out.float())
        var_out += self._rounded_parts(pz, v) + self._half_accumulator(pz, v, exact.out.float())
        self.var_out[at] = var_out

        score_error = _row_sum(p * var_score.sqrt())  # L moves by the mean of its scores' errors
        var_lse = score_error.square() + units.total**2 + (units.lse * lse).square()
        self.var_lse[at] = var_lse[..., 0] + units.denominator**2
        self.unbounded_rows[at] = score_error[..., 0] > 1
        return _ForwardNoise(p, pz, lse, slope, var_slope, var_score, rel_row, rel_p, var_pz, var_out)

    def backward(self, block: Block, exact: ref.Exact, fwd: _ForwardNoise) -> None:
        assert self.do64 is not None
        units, rows, keys = self.units, block.at_rows, block.at_keys
        dp, delta = ref.exact_dp(block, exact, self.v64, self.do64)
        gap_squared, dbias = (dp - delta).float().square(), (exact.p * (dp - delta)).float()
        dp_squared, delta, p_squared = dp.float().square(), delta.float(), fwd.p.square()
        q, k, do = self.q[rows], self.k[keys], self.do[rows]
        lost_p = _underflow(fwd.p, units.p_tiny)

        # Δ comes from the rounded output, or from rounded P and dP. Errors in P reach all of O's channels at once.
        through_p = (units.p**2 * p_squared + lost_p) * dp_squared + p_squared * fwd.var_score * gap_squared
        var_delta = _row_sum(do.square() * fwd.var_out) + (units.out * delta).square()
        var_delta += self._over_near_duplicates(block, through_p)

        dp_terms = per_kv_head(do.square(), self.v[keys].square().mT) / (1 - self.problem.dropout) ** 2
        # dO is rounded again where it is quantised like fp8 operands, or weighted for each split.
        do_unit = max(units.operand, units.p * self.problem.fp8, units.out * self.precision.half_splits)
        rel_terms = units.dot**2 + do_unit**2
        var_dp = units.score**2 * dp_squared + rel_terms * dp_terms + self.precision.eager * units.out_tiny**2
        var_dbias = dbias.square() * fwd.rel_p + lost_p * gap_squared + p_squared * var_dp
        ds, var_ds, p_slope = dbias, var_dbias, fwd.p
        if fwd.slope is not None and fwd.var_slope is not None:
            ds, p_slope = dbias * fwd.slope, fwd.p * fwd.slope
            var_ds = var_dbias * fwd.slope.square() + dbias.square() * fwd.var_slope
        var_ds = var_ds + _underflow(ds, units.ds_tiny)

        # One error in Δ shifts a whole row of dS, in proportion to P.
        self.dq.add(rows, ds, var_ds, k, self.keys.first[keys])
        var_dq = self.dq.variance(rows) + var_delta * per_kv_head(p_slope, k).square()
        var_dq += self._rounded_parts(ds, k)
        self.var_dq[rows] = self.scale**2 * var_dq + units.stored(self.scale * per_kv_head(ds, k))
        self.dk.add(keys, ds.mT, var_ds.mT, q, self.queries.first[rows])
        self.dk_from_delta.add(keys, p_slope.mT, (p_slope.square() * var_delta).mT, q, self.queries.first[rows])
        self.dv.add(keys, fwd.pz.mT, fwd.var_pz.mT, do, self.queries.second[rows])
        self.head_dk[keys] += self.scale * (ds.mT @ q)
        self.head_dv[keys] += fwd.pz.mT @ do

        if self.dbias is not None:
            var = var_dbias + p_squared * var_delta + units.out_tiny**2
            ref.add_reduced(block, self.dbias, self._summand(var))
        if self.problem.sinks is not None:
            p_sink = (self.problem.sinks[:, None, None] - fwd.lse).exp()
            # The sink is a score like any other, and its probability is rounded like any other.
            rel_sink = fwd.rel_row + units.p**2 + (units.score * self.problem.sinks[:, None, None]).square()
            lost = _underflow(p_sink, units.p_tiny) * delta.square() + units.out_tiny**2
            self.dsinks += self._summand(p_sink.square() * (var_delta + rel_sink * delta.square()) + lost).sum(
                (0, 2, 3)
            )

    def _summand(self, var: Tensor) -> Tensor:
        """Returns what adds up over rows, heads and sequences: the variance or, where rows may repeat, its root."""
        return var if self.problem.independent_rows else var.sqrt()

    def _summed(self, total: Tensor) -> Tensor:
        return total if self.problem.independent_rows else total.square()

    def variances(self, truth: Outputs) -> Outputs:
        result = Outputs(self.var_out, self.var_lse)
        if self.problem.sinks is not None and truth.lse is not None:  # rows that no block reached
            result.lse = self.var_lse.maximum((self.units.score * truth.lse.float()).square() + DOT32**2)
        if self.do64 is None:
            return result
        units, (_, _, q_len, kv_len) = self.units, self.problem.shape

        def over_group(var: Tensor, per_head: Tensor) -> Tensor:
            var = (var + units.stored(per_head)).unflatten(1, (-1, self.problem.group)).sum(2)
            if self.problem.group > 1:
                var += units.stored(per_head.unflatten(1, (-1, self.problem.group)).sum(2))
            return var * accumulations(self.precision, q_len, self.problem.group)

        var_dk = self.scale**2 * (self.dk.variance() + self.dk_from_delta.variance())
        result.dq = self.var_dq * accumulations(self.precision, kv_len)
        result.dk = over_group(var_dk, self.head_dk)
        result.dv = var_dv = over_group(self.dv.variance(), self.head_dv)
        if self.problem.shared_kv:  # both gradients come from one rounded P, so their errors need not be independent
            shared = result.dk[..., : var_dv.shape[-1]]
            shared.copy_((shared.sqrt() + var_dv.sqrt()).square())
            result.dv = None
        if self.dbias is not None and truth.dbias is not None:
            result.dbias = self._summed(self.dbias) + units.stored(truth.dbias.float())
        if truth.dsinks is not None:
            result.dsinks = self._summed(self.dsinks) + units.stored(truth.dsinks.float())
        return result


@torch.no_grad()
@ref.true_float32()
def budget(problem: Problem, precision: Precision, truth: Outputs) -> Budget:
    """Returns σ for every tensor in `truth`, in the same shapes."""
    model = _Model(problem, precision)
    for block in ref.blocks(problem):
        exact = ref.exact_forward(block, model.q64, model.k64, model.v64)
        forward = model.forward(block, exact)
        if problem.do is not None:
            model.backward(block, exact, forward)
    sigma = {name: (var + FLOOR**2).sqrt_() for name, var in model.variances(truth).tensors().items()}
    return Budget(ref.sequence_first(Outputs(**sigma)), model.unbounded_rows)
