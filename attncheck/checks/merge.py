"""`merge`: partial results over parts of the keys, joined by their LSEs, equal the whole."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from attncheck import ref
from attncheck.attention.problem import ALL
from attncheck.attention.tensors import plain_tensor
from attncheck.checks.partitions import Piece, pieces, shares
from attncheck.checks.trial import Outcome, Trial, first_failure
from attncheck.errors import Unsupported
from attncheck.expected import Expected
from attncheck.inputs import Call, Outputs, Problem, gather


@dataclass
class _Part:
    problem: Problem
    call: Call
    outputs: Outputs  # as the backend gave them, still attached to autograd
    rows: slice | list[int] = field(default_factory=lambda: ALL)  # its queries and keys in the whole problem
    keys: slice | list[int] = field(default_factory=lambda: ALL)

    @property
    def lse(self) -> Tensor:
        """The LSE, with -inf in rows without keys whatever the backend puts there."""
        assert self.outputs.lse is not None
        return self.outputs.lse.float().masked_fill(~ref.rows_with_keys(self.problem), -math.inf)


def merge(trial: Trial) -> Outcome:
    trial.require_right(trial.run(return_lse=True))
    return first_failure(_variants(trial))


def _variants(trial: Trial) -> Iterator[Outcome | None]:
    case = trial.case
    plain_gradients = trial.has_gradients and not (case.fp8 or case.bias_grad or case.quantize != "none")
    if case.partition != "none":
        yield from _across_ranks(trial, gradients=plain_gradients)
        return
    parts = _run_parts(trial, gradients=plain_gradients)
    if not parts:
        return
    joined = _join(trial, [part.outputs.out for part in parts], [part.lse for part in parts])
    yield _judged(trial, joined, trial.expected, "joined from parts")
    if plain_gradients and (grads := _gradients(trial, parts, joined)):
        yield _judged(trial, grads, trial.expected, "through joined parts")

    assert joined.lse is not None
    twice = _join(trial, [joined.out.detach()] * 2, [joined.lse.detach()] * 2)
    assert twice.lse is not None
    yield _judged(trial, Outputs(twice.out, twice.lse - math.log(2)), trial.expected, "joined with itself, less ln 2")
    by_position = any(option.kind != "number" for option in trial.problem.options)
    if case.storage == "dense" and case.batch > 1 and case.cache == "none" and not (case.fp8 or by_position):
        yield _shared_prefix(trial)


def _across_ranks(trial: Trial, *, gradients: bool) -> Iterator[Outcome]:
    """Runs each rank's queries against each rank's keys, and joins one partial result for each rank's keys."""
    case, (batch, heads, q_len, kv_len) = trial.case, trial.problem.shape
    parts, outs, lses = [], [], []
    for keys in shares(kv_len, case.partition, case.ranks):
        out = torch.zeros_like(trial.inference_outputs.out, memory_format=torch.contiguous_format)
        lse = out.new_full((batch, heads, q_len), -math.inf, dtype=torch.float32)
        for piece in pieces(case, keys):
            if (part := _run_piece(trial, piece, gradients=gradients)) is None:
                return
            with torch.enable_grad():
                out[:, piece.rows], lse[..., piece.rows] = part.outputs.out, part.lse
            parts.append(part)
        outs.append(out)
        lses.append(lse)
    joined, context = _join(trial, outs, lses), f"a {case.partition} partition over {case.ranks} ranks"
    yield _judged(trial, joined, trial.expected, f"joined from {context}")
    if gradients and (grads := _gradients(trial, parts, joined)):
        yield _judged(trial, grads, trial.expected, f"through {context}")


def _run_piece(trial: Trial, piece: Piece, *, gradients: bool) -> _Part | None:
    whole, (rows, keys, is_causal) = trial.problem, piece
    problem = whole.replace(
        q=whole.q[:, rows],
        k=whole.k[:, keys],
        v=whole.v[:, keys],
        do=None if whole.do is None else whole.do[:, rows],
        causal=whole.causal if is_causal else "none",
    )
    part = _run_part(trial, problem, gradients=gradients)
    return part and dataclasses.replace(part, rows=rows, keys=keys)


def _judged(trial: Trial, got: Outputs, expected: Expected, context: str) -> Outcome:
    got = Outputs(**{name: plain_tensor(x).detach() for name, x in got.tensors().items()})
    # The parts come back rounded to the output dtype, whatever the backend's class.
    verdict = trial.rule.judge(got, expected, trial.precision.replace(half_splits=True))
    return Outcome.of(verdict, got, expected, context)


def _run_part(trial: Trial, problem: Problem, *, gradients: bool = False) -> _Part | None:
    has_empty = any(not keys for _, keys in problem.lengths) and problem.shape[0] > 1
    case = trial.variant(problem, partition="none", **({"lengths": "empty"} if has_empty else {}))
    if case is None or trial.declined(case, lse=True, gradients=gradients):
        return None
    call = trial.store(problem, case, gradients=gradients, return_lse=True)
    try:
        return _Part(problem, call, trial.execute(call, backward=False))
    except Unsupported:
        return None


def _run_parts(trial: Trial, *, gradients: bool) -> list[_Part]:
    """Runs two uneven parts of the keys or, if the kernel declines those, two halves."""
    kv_len = trial.case.kv_len
    for cut in (max(kv_len // 3, 1), kv_len // 2):
        keys = (slice(cut), slice(cut, None))
        parts = [_run_part(trial, trial.problem.part(keys=part), gradients=gradients) for part in keys]
        if all(parts):
            return [dataclasses.replace(part, keys=own) for part, own in zip(parts, keys, strict=True) if part]
    return []


def _join(trial: Trial, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Outputs:
    """Joins the parts. If the library has a function for that, it is used, and gets two empty parts as well."""
    nothing = [torch.zeros_like(outs[0])] * 2, [torch.full_like(lses[0], -math.inf)] * 2
    with trial.blamed(), torch.enable_grad():
        own = trial.backend.merge([*nothing[0], *outs], [*nothing[1], *lses])
    if own is not None:
        return own
    with torch.enable_grad():
        stacked = torch.stack(list(lses)).double()  # (parts, B, H, Sq)
        dead = (stacked == -math.inf).all(0)
        stacked = stacked.masked_fill(dead, 0)
        weights = (stacked.softmax(0) * ~dead).transpose(2, 3)[..., None]
        parts = torch.stack(list(outs)).masked_fill(weights == 0, 0)  # a part may leave its empty rows undefined
        return Outputs(
            (weights * parts).sum(0).to(outs[0].dtype), stacked.logsumexp(0).masked_fill(dead, -math.inf).float()
        )


def _gradients(trial: Trial, parts: list[_Part], joined: Outputs) -> Outputs | None:
    """Returns the gradients through a differentiable LSE, or by giving each part the joined output and LSE."""
    assert joined.lse is not None
    backend, each = trial.backend, []
    if backend.differentiable_lse:
        inputs = [part.call.differentiable() for part in parts]
        with trial.blamed():
            grads = iter(torch.autograd.grad(joined.out, [x for own in inputs for x in own.values()], trial.problem.do))
        each = [
            part.outputs.replace(**{name: next(grads) for name in own}) for part, own in zip(parts, inputs, strict=True)
        ]
    else:
        lse = joined.lse.detach().masked_fill(joined.lse == -math.inf, next(iter(backend.dead_lse), -math.inf))
        try:
            with trial.blamed():
                each = [
                    backend.backward_from(part.call, joined.out.detach()[:, part.rows], lse[..., part.rows])
                    for part in parts
                ]
        except Unsupported:
            return None
    totals = {
        name: torch.zeros_like(getattr(trial.problem, name[1]), dtype=torch.float64)
        for name in parts[0].call.differentiable()
    }
    for got, part in zip(each, parts, strict=True):
        logical = gather(got, part.call, part.problem).tensors()
        for name, total in totals.items():
            total[:, part.rows if name == "dq" else part.keys] += logical[name]
    return Outputs(joined.out, **totals)


def _shared_prefix(trial: Trial) -> Outcome | None:
    """Joins one call of all queries on a common prefix with one of each sequence on the rest of its keys."""
    problem, cut = trial.problem.replace(do=None, ignore_rows=None), trial.case.kv_len // 2
    batch, heads, q_len, _ = problem.shape
    k, v = (torch.cat((x[:1, :cut].expand(batch, -1, -1, -1), x[:, cut:]), 1) for x in (problem.k, problem.v))
    whole = problem.replace(k=k, v=v)
    prefix = _run_part(trial, whole.part(slice(1), keys=slice(cut)).replace(q=whole.q.flatten(0, 1)[None]))
    rest = _run_part(trial, whole.part(keys=slice(cut, None)))
    if prefix is None or rest is None:
        return None
    out = prefix.outputs.out.reshape(rest.outputs.out.shape)
    lse = prefix.lse.reshape(heads, batch, q_len).transpose(0, 1).contiguous()
    joined = _join(trial, [out, rest.outputs.out], [lse, rest.lse])
    return _judged(trial, joined, Expected(whole), "joined from a shared prefix and each sequence's own keys")
