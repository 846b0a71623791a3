"""Each element's rounding budget σ: the size of the error that legitimate rounding gives there.

Every rounding that the precision class allows is an independent error whose standard deviation is taken as its
largest value. Variances are carried through the equations in `ref.py`, to first order, in float32. docs/verdict.md
derives each term. Shapes are those of `ref.py`; `var_x` is a variance and `rel_x` a relative variance.
"""

import math
from collections.abc import Sequence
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
CHANNELS_IN_TURN = 8  # `half_dots`: a thread adds this many products one by one, and a tree joins the threads' sums
ROUNDINGS_PER_BUDGET = 4  # σ is the largest error of one rounding, about twice the typical one


def _quantised_to(problem: Problem, precision: Precision) -> torch.dtype | None:
    """Returns the fp8 dtype to which the kernel itself rounds Q, K and V, if it does."""
    return problem.quantize or (torch.float8_e4m3fn if precision.fp8 and not problem.fp8 else None)


def units_of(problem: Problem, precision: Precision) -> Units:
    inside = _quantised_to(problem, precision)
    product, result = FloatFormat(inside or problem.dtype), FloatFormat(problem.out_dtype)
    p, out = product.unit, result.unit
    operand = p if inside else 0.0
    if precision.tf32 and problem.dtype == torch.float32:
        p = operand = TF32
    dot = DOT8 if product.is_fp8 else DOT32
    score = max(dot, out) if precision.eager else dot
    if precision.half_dots:  # each partial sum that holds a product is rounded too
        roundings = CHANNELS_IN_TURN + math.log2(max(problem.q.shape[-1] / CHANNELS_IN_TURN, 1))
        score = max(dot, out * math.sqrt(1 + roundings / ROUNDINGS_PER_BUDGET))
    p_tiny = product.tiny / product.p_gain / (1 - problem.dropout)  # P may be rounded before dropout rescales it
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


def _root(var: Tensor) -> Tensor:
    """Returns the square root. On a CPU `sqrt` is ten times slower at 0, which is the variance of every hidden pair."""
    return var.rsqrt().reciprocal_()


def _underflow(x: Tensor, tiny: Tensor | float) -> Tensor:
    """Returns the variance of underflow, which loses half a subnormal step and never more than the value."""
    return x.abs().clamp_(max=tiny).square_()


def _underflows(units: Units) -> bool:
    """Returns False if the variance of underflow is itself 0 in float32."""
    return units.ds_tiny > FLOOR**2


def accumulations(precision: Precision, rows: int, heads: int = 1) -> float:
    """Returns the factor by which `half_grads` multiplies a variance. Every head has at least one tile."""
    roundings = heads * math.ceil(rows / GRADIENT_TILE) if precision.half_grads else 1
    return max(1.0, roundings / ROUNDINGS_PER_BUDGET)


def heads_underflow_alike(problem: Problem, precision: Precision) -> bool:
    """Returns whether all the heads of a group may lose the same small weights, so that their errors add up."""
    has_alike_heads = problem.group > 1 and problem.do is not None and not problem.independent_rows
    return has_alike_heads and _underflows(units_of(problem, precision))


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


def _product_variance(independent: Tensor, same_signed: Tensor) -> Tensor:
    """Returns the variance of a sum of products Σ a·x with noisy a, and uses up its arguments.

    It is the larger of that of independent errors, Σ var(a)·x², and the square of same-signed ones, Σ ±σ(a)·x.
    """
    return torch.maximum(independent, same_signed.square_(), out=independent)


class _ProductOverRows:
    """Gathers the two sums of `_product_variance` where they run over the queries, and so over many blocks."""

    def __init__(self, like: Tensor) -> None:
        self.independent, self.same_signed = torch.zeros_like(like), torch.zeros_like(like)

    def add(self, keys: tuple[slice, ...], var_a: Tensor, x_squares: Tensor, signed_sigma_a: Tensor, x: Tensor) -> None:
        ref.add_over_rows(self.independent[keys], var_a, x_squares)
        ref.add_over_rows(self.same_signed[keys], signed_sigma_a, x)

    def variance(self) -> Tensor:
        return _product_variance(self.independent, self.same_signed)


@dataclass
class _ForwardNoise:
    """What the backward needs from one block's forward, in float32."""

    p: Tensor
    p_squared: Tensor
    pz: Tensor
    lse: Tensor  # 0 in rows with no key
    slope: Tensor | None  # of the modifiers that bend the scores
    var_slope: Tensor | None
    var_p_from_score: Tensor
    rel_row: Tensor  # of the factor that all of a row's probabilities share
    rel_p: Tensor
    var_pz: Tensor
    sigma_pz: Tensor
    var_out: Tensor


class _Model:
    """Walks the blocks of one problem, and gathers the variance of every result."""

    def __init__(self, problem: Problem, precision: Precision, operands: ref.Operands) -> None:
        self.problem, self.precision, self.units = problem, precision, units_of(problem, precision)
        self.scale = problem.softmax_scale
        self.underflows = _underflows(self.units)
        q, k, v, do = operands
        self.q, self.k, self.v = q.float(), k.float(), v.float()
        self.q_squares, self.k_squares = self.q.square(), self.k.square()
        self.keys, self.queries = near_duplicates_of(problem, precision, *operands)
        self.var_lost_v = None
        if (inside := _quantised_to(problem, precision)) and v.numel():  # its largest element gets the top code
            step = self.v.nan_to_num(0, 0, 0).abs().amax() / torch.finfo(inside).max
            self.var_lost_v = _underflow(self.v, step * FloatFormat(inside).tiny)
        self.var_rotated = None
        if problem.rotary is not None:
            self.var_rotated = [rotation_variance(problem, name).transpose(1, 2) for name in "qk"]

        batch, heads, q_len, kv_len = problem.shape
        zeros = self.q.new_zeros
        self.var_out, self.var_lse = zeros(batch, heads, q_len, self.v.shape[-1]), zeros(batch, heads, q_len)
        self.unbounded_rows = zeros((batch, heads, q_len), dtype=torch.bool)
        if do is not None:
            self.do, self.var_dq = do.float(), zeros(self.q.shape)
            # For each query head: kernels may round every head's dK and dV before they add up a group.
            self.head_dk, self.head_dv = (zeros(batch, heads, kv_len, x.shape[-1]) for x in (self.k, self.v))
            self.dk, self.dk_from_delta = _ProductOverRows(self.head_dk), _ProductOverRows(self.head_dk)
            self.dv = _ProductOverRows(self.head_dv)
            self.dbias = zeros(problem.bias.shape) if problem.bias is not None and problem.bias_grad else None
            self.dsinks = zeros(heads)

    def _over_near_duplicates(self, block: Block, x: Tensor) -> Tensor:
        """Returns the variance of a row's sum of errors with variances x, in which near-duplicate keys err together."""
        count = self.keys.count
        return _row_sum(x) if count is None else per_kv_head(x, count[block.at_keys])

    def _rounded_parts(self, a: Tensor, x: Tensor) -> Tensor | float:
        """Returns the variance that `half_splits` adds to a product over the keys."""
        size = -(-a.shape[-1] // SPLITS)
        return sum(
            self.units.stored(per_kv_head(*part)) for part in zip(a.split(size, -1), x.split(size, -2), strict=True)
        )

    def _half_accumulator(self, pz: Tensor, v: Tensor, out: Tensor) -> Tensor:
        """Returns the variance that `half_acc` adds to the output."""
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
        var = per_kv_head(q_squares, k_squares.mT).add_(exact.raw.float().square_())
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
        return var.masked_fill_(exact.p.logical_not(), 0), slope, var_slope

    def add(self, block: Block, exact: ref.Exact, back: ref.ExactBackward | None) -> None:
        forward = self._forward(block, exact)
        if back is not None:
            self._backward(block, back, forward)

    def _forward(self, block: Block, exact: ref.Exact) -> _ForwardNoise:
        units, rows, keys = self.units, block.at_rows, block.at_keys
        var_score, slope, var_slope = self._score_noise(block, exact)
        p, lse, out = exact.p.float(), exact.lse.float().nan_to_num_(neginf=0), exact.out.float()
        pz, p_squared, v = p if exact.z is None else exact.pz.float(), p.square(), self.v[keys]

        score_error = _row_sum(_root(var_score).mul_(p))  # L moves by the mean of its scores' errors
        var_lse = score_error.square() + units.total**2 + (units.lse * lse).square()
        self.var_lse[rows] = var_lse[..., 0] + units.denominator**2
        self.unbounded_rows[rows] = score_error[..., 0] > 1

        # A row shares the errors of its denominator: the sum itself, exp(-L), and the scores that make it up.
        from_score = p_squared * var_score
        rel_row = units.total**2 + (DOT32 * lse).square() + self._over_near_duplicates(block, from_score)
        rel_p = var_score.add_(rel_row + units.p**2 + units.operand**2)
        var_pz = var_weights = rounded = (p_squared if exact.z is None else pz.square()) * rel_p
        if self.underflows:
            var_pz = var_weights = _underflow(pz, units.p_tiny).add_(rounded)
            if not self.precision.eager:  # a fused forward rounds exp(S - max), which underflows later than P
                var_weights = _underflow(pz, units.p_tiny * p.amax(-1, keepdim=True)).add_(rounded)
        sigma_weights = _root(var_weights)
        sigma_pz = sigma_weights if var_pz is var_weights or self.problem.do is None else _root(var_pz)

        var_out = _product_variance(per_kv_head(var_weights, self.keys.second[keys]), per_kv_head(sigma_weights, v))
        var_out += units.stored(out)
        if self.var_lost_v is not None:
            var_out += per_kv_head(pz.square(), self.var_lost_v[keys])
        if self.precision.half_splits:
            var_out += self._rounded_parts(pz, v)
        if self.precision.half_acc:
            var_out += self._half_accumulator(pz, v, out)
        self.var_out[rows] = var_out
        return _ForwardNoise(
            p, p_squared, pz, lse, slope, var_slope, from_score, rel_row, rel_p, var_pz, sigma_pz, var_out
        )

    def _backward(self, block: Block, back: ref.ExactBackward, fwd: _ForwardNoise) -> None:
        units, rows, keys = self.units, block.at_rows, block.at_keys
        gap_squared, dp_squared = back.gap.float().square_(), back.dp.float().square_()
        dbias, delta = back.dbias.float(), back.delta.float()
        q, k, do = self.q[rows], self.k[keys], self.do[rows]
        do_squares, dbias_squared = do.square(), dbias.square()

        # dO is rounded again where it is quantised like fp8 operands, or weighted for each split.
        do_unit = max(units.operand, units.p * self.problem.fp8, units.out * self.precision.half_splits)
        rel_terms = (units.dot**2 + do_unit**2) / (1 - self.problem.dropout) ** 2
        var_dp = per_kv_head(rel_terms * do_squares, self.v[keys].square().mT).add_(dp_squared, alpha=units.score**2)
        if self.precision.eager:
            var_dp += units.out_tiny**2
        var_dbias = var_dp.mul_(fwd.p_squared).addcmul_(dbias_squared, fwd.rel_p)

        # Δ comes from the rounded output, or from rounded P and dP. Errors in P reach all of O's channels at once.
        through_p = (fwd.var_p_from_score * gap_squared).addcmul_(fwd.p_squared, dp_squared, value=units.p**2)
        if self.underflows:
            lost_p = _underflow(fwd.p, units.p_tiny)
            var_dbias, through_p = var_dbias.addcmul_(lost_p, gap_squared), through_p.addcmul_(lost_p, dp_squared)
        var_delta = _row_sum(do_squares * fwd.var_out) + (units.out * delta).square()
        var_delta += self._over_near_duplicates(block, through_p)

        ds, var_ds, p_slope, p_slope_squared = dbias, var_dbias, fwd.p, fwd.p_squared
        if fwd.slope is not None and fwd.var_slope is not None:
            ds, p_slope = dbias * fwd.slope, fwd.p * fwd.slope
            var_ds = (var_dbias * fwd.slope.square()).addcmul_(dbias_squared, fwd.var_slope)
            p_slope_squared = p_slope.square()
        if self.underflows:
            var_ds = _underflow(ds, units.ds_tiny).add_(var_ds)
        sigma_ds = _root(var_ds).copysign_(ds)

        # One error in Δ shifts a whole row of dS, in proportion to P.
        var_dq = _product_variance(per_kv_head(var_ds, self.keys.first[keys]), per_kv_head(sigma_ds, k))
        var_dq = var_dq.addcmul_(per_kv_head(p_slope, k).square_(), var_delta)
        if self.precision.half_splits:
            var_dq += self._rounded_parts(ds, k)
        self.var_dq[rows] = units.stored(back.dq.float()).add_(var_dq, alpha=self.scale**2)
        q_squares = self.queries.first[rows]
        self.dk.add(keys, var_ds, q_squares, sigma_ds, q)
        self.dk_from_delta.add(keys, p_slope_squared, var_delta * q_squares, p_slope, var_delta.sqrt() * q)
        self.dv.add(keys, fwd.var_pz, self.queries.second[rows], fwd.sigma_pz, do)
        ref.add_over_rows(self.head_dk[keys], ds, self.scale * q)
        ref.add_over_rows(self.head_dv[keys], fwd.pz, do)

        if self.dbias is not None:
            var = var_dbias + fwd.p_squared * var_delta + units.out_tiny**2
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

    def _variances(self, truth: Outputs) -> Outputs:
        result = Outputs(self.var_out, self.var_lse)
        if self.problem.sinks is not None and truth.lse is not None:  # rows that no block reached
            result.lse = self.var_lse.maximum((self.units.score * truth.lse.float()).square() + DOT32**2)
        if self.problem.do is None:
            return result
        units, (_, _, q_len, kv_len) = self.units, self.problem.shape

        def summed(x: Tensor) -> Tensor:
            return x.unflatten(1, (-1, self.problem.group)).sum(2)

        def over_group(var: Tensor, per_head: Tensor, same_signed: Tensor | None) -> Tensor:
            var += units.stored(per_head)
            if self.problem.group > 1:
                var = summed(var) if same_signed is None else _product_variance(summed(var), same_signed)
                var += units.stored(summed(per_head))
            return var.mul_(accumulations(self.precision, q_len, self.problem.group))

        alike_dk = alike_dv = None
        if heads_underflow_alike(self.problem, self.precision):
            alike_dk, alike_dv = self.scale * summed(self.dk.same_signed), summed(self.dv.same_signed)
        var_dk = self.dk.variance().add_(self.dk_from_delta.variance()).mul_(self.scale**2)
        result.dq = self.var_dq.mul_(accumulations(self.precision, kv_len))
        result.dk = over_group(var_dk, self.head_dk, alike_dk)
        result.dv = var_dv = over_group(self.dv.variance(), self.head_dv, alike_dv)
        if self.problem.shared_kv:  # both gradients come from one rounded P, so their errors need not be independent
            shared = result.dk[..., : var_dv.shape[-1]]
            shared.copy_((shared.sqrt() + var_dv.sqrt()).square())
            result.dv = None
        if self.dbias is not None and truth.dbias is not None:
            result.dbias = self._summed(self.dbias) + units.stored(truth.dbias.float())
        if truth.dsinks is not None:
            result.dsinks = self._summed(self.dsinks) + units.stored(truth.dsinks.float())
        return result

    def finished(self, truth: Outputs) -> Budget:
        sigma = {name: var.add_(FLOOR**2).sqrt_() for name, var in self._variances(truth).tensors().items()}
        return Budget(ref.sequence_first(Outputs(**sigma)), self.unbounded_rows)


@torch.no_grad()
@ref.true_float32()
def budgets(problem: Problem, precisions: Sequence[Precision], truth: Outputs | None) -> tuple[Outputs, list[Budget]]:
    """Returns the truth, and σ of each of its tensors for each precision class.

    One pass over the blocks gives them all. It gives the truth too, unless that is known already.
    """
    operands = ref.operands(problem, torch.float64)
    models = [_Model(problem, precision, operands) for precision in precisions]
    readers = [model.add for model in models]
    if truth is None:
        total = ref.TruthSum(problem, operands)
        ref.walk(problem, operands, total.add, *readers)
        truth = total.finished()
    else:
        ref.walk(problem, operands, *readers)
    return truth, [model.finished(truth) for model in models]


def budget(problem: Problem, precision: Precision, truth: Outputs) -> Budget:
    """Returns σ for every tensor in `truth`, in the same shapes."""
    _, (only,) = budgets(problem, [precision], truth)
    return only
