"""Mistakes in the backward's own formulas: P = exp(S - L), dS = P ∘ (dP - Δ) ∘ f', and the sums over queries."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.excerpt import Excerpt, Intermediates, Prediction, least_squares, row_factors, solve_normal
from attncheck.diagnose.locate import spans

_MAX_UNKNOWNS = 1024  # queries whose weights are solved for together
_OVERDETERMINED = 4  # equations for each unknown
_MIN_KEYS = 3.0  # that share a typical row's weight; with fewer, any error in dS looks like one number for each row
_VARIES = 0.02  # factors that differ by less are one constant
_DELTA = "Δ = rowsum(dO ∘ O)"


def wrong_terms(e: Evidence) -> Iterator[Prediction]:
    if (x := e.excerpt) is None or not e.backward:
        return
    t = x.terms
    yield x.predict("delta", f"dS = P ∘ dP: the term {_DELTA} is not subtracted", delta=0.0)
    yield x.predict("delta", f"dS = P ∘ (dP + Δ): the term {_DELTA} has the wrong sign", delta=-t.delta)
    if e.wrong_rows(x.names[0]).flatten(0, 1).any(0).all():  # in some heads alone, V or dO was read as zeros
        yield x.predict("gradient_term", "dS = -P ∘ Δ: the term dP = dO Vᵀ is missing", dp=0.0)
    yield x.predict("gradient_term", "dS = P: the factor dP - Δ is missing", ds=t.p * t.slope)
    for kept in (t.visible, 1.0):
        yield x.predict("gradient_term", "dS = dP - Δ: the factor P is missing", ds=(t.dp - t.delta) * t.slope * kept)
    for base, how in ((math.log(2), "exp2 where exp is needed"), (1 / math.log(2), "exp where exp2 is needed")):
        yield x.predict("gradient_term", f"P recomputed with {how}", p=t.p**base)
    yield x.predict("backward_lse", "P = exp(S): the LSE is not subtracted", lse=0.0)
    yield x.predict("backward_lse", "P = exp(S + LSE): the LSE has the wrong sign", lse=-t.lse)
    if isinstance(t.slope, Tensor):
        yield x.predict("score_derivative", f"dS without the derivative of {_bending(e)}", slope=1.0)
    if isinstance(t.z, Tensor):
        yield x.predict("gradient_term", "dP without the dropout mask and its rescale", dp=t.do @ t.v.mT)
        yield x.predict("gradient_term", "dV without the dropout mask and its rescale", pz=t.p)


def _bending(e: Evidence) -> str:
    return " and ".join(modifier.words for modifier in e.problem.modifiers if modifier.bends_scores)


def fitted_derivative(e: Evidence) -> Iterator[Prediction]:
    """Fits f' as a polynomial of degree 2 in the bent score, which the derivative of tanh is."""
    if (x := e.excerpt) is None or not e.backward or "dv" in x.names or not isinstance(x.terms.slope, Tensor):
        return
    t, name = x.terms, x.names[0]
    powers = torch.stack([t.bent**power for power in range(3)])
    bases = torch.stack([t.replace(slope=power).result(name).flatten() for power in powers])
    slope = torch.tensordot(least_squares(bases, x.got[name].flatten()), powers, 1)
    if _varies((slope / t.slope)[t.visible]):
        yield x.predict("score_derivative", f"dS with a wrong derivative of {_bending(e)}", slope=slope)


def _varies(factors: Tensor) -> bool:
    return factors.numel() > 1 and bool((factors - factors.median()).abs().max() > _VARIES * factors.abs().median())


def _query_weights(x: Excerpt, terms: Intermediates, name: str, target: Tensor) -> Tensor | None:
    """Returns the weight (G, n, 1) of each query's term that brings a gradient nearest to the target."""
    if name == "dq":
        return row_factors(target, terms.result(name))
    if x.problem.shared_kv:  # dK is then a sum of two products
        return None
    weights, rows = (matrix[0] for matrix in terms.product(name))  # (m, G · n) and (G · n, D)
    if len(rows) > min(_MAX_UNKNOWNS, target.numel() // _OVERDETERMINED):
        return None
    gram, moments = (weights.T @ weights) * (rows @ rows.T), (weights.T @ target[0] * rows).sum(-1)
    return solve_normal(gram, moments).view(*x.terms.q.shape[:2], 1)


def _has_spread_rows(x: Excerpt) -> bool:
    keys = 1 / x.terms.p.square().sum(-1)
    return bool(keys[keys.isfinite()].median() >= _MIN_KEYS)


def fitted_delta(e: Evidence) -> Iterator[Prediction]:
    if (x := e.excerpt) is None or not e.backward or "dv" in x.names or not _has_spread_rows(x):
        return
    t, results = x.terms, {}
    for name in x.names:
        if (excess := _query_weights(x, t.replace(ds=-t.p * t.slope), name, x.error[name])) is None:
            return
        results[name] = t.replace(delta=t.delta + excess).result(name)
    yield Prediction("delta", f"a wrong {_DELTA}: it is miscomputed, or read from the wrong place", results)


def fitted_query_weights(e: Evidence) -> Iterator[Prediction]:
    """Fits a factor to each query's row of P. Factors of 0 and 1 mean lost queries, and others a wrong LSE."""
    if (x := e.excerpt) is None or not e.backward or not _has_spread_rows(x):
        return
    t, factors = x.terms, {}
    for name in x.names:
        if (found := _query_weights(x, t, name, x.got[name])) is None:
            return
        factors[name] = found.clamp(min=0)

    def results(weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: t.replace(p=t.p * weight).result(name) for name, weight in weights.items()}

    last, whole = x.names[-1], {name: weight.round() for name, weight in factors.items()}
    counted = t.visible.sum(-1, keepdim=True) > (0 if last == "dv" else 1)  # a query with one key has no dS
    if x.misfit(results(whole)) is None:
        if _varies(factors[last][counted]):
            text = "P off by one factor in each row: the backward has the wrong LSE"
            yield Prediction("backward_lse", text, results(factors))
    elif "dq" not in x.names and set(whole[last][counted].tolist()) == {0, 1}:
        lost = ((whole[last] == 0) & counted)[..., 0]
        heads = f" of heads {spans(lost.any(1), list(range(x.heads.start, x.heads.stop)))}" if len(lost) > 1 else ""
        yield Prediction("lost_queries", f"a sum that leaves out queries {spans(lost.any(0))}{heads}", results(whole))
