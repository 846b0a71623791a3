"""The rules: numbers in, verdict out. Every test is written `not (x <= limit)`, so that NaN fails."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from attncheck import decoys
from attncheck.attention.problem import GRADIENTS
from attncheck.attention.units import DOT32
from attncheck.budget.noise import units_of
from attncheck.budget.precision import EAGER, Precision
from attncheck.errors import UsageError, suggest
from attncheck.expected import Expected
from attncheck.inputs import Outputs
from attncheck.results.model import Measurement

SIGMAS = 6.0  # the default limit for an element, in units of its σ
_TOGETHER_ELEMENTS = 2**24
T = TypeVar("T")


@dataclass
class Comparison:
    """One tensor beside its truth. Elements that are not judged count as exact."""

    name: str
    got: Tensor
    expected: Expected
    precision: Precision

    @cached_property
    def _unjudged(self) -> Tensor:
        unjudged = ~self.expected.judged(self.name)
        return unjudged | self._rightly_overflows() if self.got.dtype == torch.float16 else unjudged

    def _rightly_overflows(self) -> Tensor:
        """Returns where the result is infinite and the truth, give or take its limit, is beyond its dtype's range."""
        bound, truth = self.expected.bound(self.name, self.precision), getattr(self.expected.truth, self.name)
        reach = truth * self.got.sign() + SIGMAS * bound.nan_to_num(0, posinf=0)
        return self.got.isinf() & (reach > torch.finfo(self.got.dtype).max)

    @cached_property
    def truth(self) -> Tensor:
        return self.expected.truth.tensors()[self.name].masked_fill(self._unjudged, 0)

    @cached_property
    def value(self) -> Tensor:
        return self.got.double().masked_fill(self._unjudged, 0)

    @cached_property
    def error(self) -> Tensor:
        return (self.value - self.truth).abs_()

    def in_sigmas(self, precision: Precision) -> Tensor:
        """Returns each element's error over its σ."""
        return self.error / self._bound(precision)

    def _bound(self, precision: Precision) -> Tensor:
        """Returns σ, with infinity where NaN inputs have made it NaN."""
        return self.expected.bound(self.name, precision).nan_to_num(nan=math.inf, posinf=math.inf)

    def sigma(self, precision: Precision) -> Tensor:
        return self.expected.budget(precision).sigma.tensors()[self.name].masked_fill(self._unjudged, 0)

    @cached_property
    def figures(self) -> dict[str, float]:
        """Everything that the default rule and the report need, reduced on the device and read in one go."""
        return _figures_of([self])[0]

    def _fused_operands(self) -> tuple[Tensor, ...]:
        name, expected, precision = self.name, self.expected, self.precision
        truth, rows = getattr(expected.truth, name), expected.judged_rows(name)
        bound = expected.bound(name, precision)
        return (
            self.got,
            truth if rows is None else truth.masked_fill(~rows, math.nan),
            getattr(expected.baseline, name),
            getattr(expected.budget(precision).sigma, name),
            bound,
            expected.bound(name, precision.replace(eager=False)) if precision.eager else bound,
        )

    @property
    def _may_skip_masking(self) -> bool:
        """Masking is slow, so it waits for a figure that is not finite to show the need. An LSE is often -inf."""
        return self.name != "lse" and self.expected.judged_rows(self.name) is None

    def _reduced(self, *, masked: bool) -> dict[str, Tensor]:
        """Returns the figures on the device, less those that an earlier verdict has."""
        name, expected, precision = self.name, self.expected, self.precision
        bound_of = self._bound if masked else partial(expected.bound, name)
        bound = bound_of(precision).double()  # before the truth, which then comes from the budget's pass
        truth = self.truth if masked else getattr(expected.truth, name)
        scratch = torch.empty_like(truth)

        def as_judged(x: Tensor) -> Tensor:
            """Returns x in float64, in memory that the next call uses again."""
            scratch.copy_(x.detach())
            return scratch.masked_fill_(self._unjudged, 0) if masked else scratch

        value = as_judged(self.got)
        figures = {"dot": (value * truth).sum(), "value_norm": value.norm()}
        if masked:
            figures["not_finite"] = (~value.isfinite()).sum().double()
        error = value.sub_(truth).abs_()
        figures |= {"max_error": error.amax(), "mean_error": error.mean()}
        if precision.eager:
            figures["fused_sigmas"] = (error / bound_of(precision.replace(eager=False))).amax()
        figures["sigmas"] = error.div_(bound).amax()
        figures.setdefault("fused_sigmas", figures["sigmas"])

        if (name, precision) not in expected.figures:  # these are the same for every answer
            baseline_error = as_judged(getattr(expected.baseline, name)).sub_(truth).abs_()
            figures |= {"baseline_max": baseline_error.amax(), "baseline_mean": baseline_error.mean()}
            sigma = self.sigma(precision) if masked else getattr(expected.budget(precision).sigma, name)
            figures |= {"largest_sigma": sigma.amax().double(), "truth_norm": truth.norm()}
            figures["truth_sigmas"] = torch.div(truth, bound, out=scratch).abs_().amax()
        return figures

    def reach_of_any_mean(self) -> Tensor | None:
        """Returns how far from the true output any weighted mean of V can be, in the rows that have no other bound.

        However wrong the scores are, the weights are positive and add up to 1. None if there are no such rows, or if
        dropout, fp8 or a half-precision accumulator may lose much of that sum.
        """
        problem, budget, lse = self.expected.problem, self.expected.budget(self.precision), self.expected.truth.lse
        loses_weight = problem.dropout or self.low_precision or self.precision.half_acc
        if self.name != "out" or lse is None or loses_weight or not budget.any_unbounded:
            return None
        v, unused = problem.v.double(), ~problem.used_keys()[..., None, None]
        low, high = (
            (sign * v).masked_fill(unused, -math.inf).amax(1, keepdim=True).repeat_interleave(problem.group, 2) * sign
            for sign in (-1, 1)
        )
        if problem.sinks is not None:  # the sink is a key whose value is 0
            low, high = low.clamp(max=0), high.clamp(min=0)
        units = units_of(problem, self.precision)
        of_the_sum = units.p + units.operand + units.out + units.total + DOT32 * lse.abs().transpose(1, 2)[..., None]
        slack = SIGMAS * (of_the_sum * torch.maximum(low.abs(), high.abs()) + units.out_tiny)
        reach = torch.maximum(high - self.truth, self.truth - low) + slack
        return reach.where(budget.unbounded_rows.transpose(1, 2)[..., None], math.inf)

    def worst(self) -> tuple[int, ...]:
        """Returns the position of the element that is furthest beyond its σ."""
        index = self.in_sigmas(self.precision).argmax()
        return tuple(map(int, torch.unravel_index(index.cpu(), self.got.shape)))

    def share_beyond(self, atol: float, rtol: float, sigmas: float = 0.0) -> float:
        """Returns the share of elements beyond all the tolerances. As in aiter's rule, NaN is not beyond."""
        beyond = (self.error > atol) & (self.error > rtol * self.truth.abs())
        if sigmas:
            beyond &= self.in_sigmas(self.precision) > sigmas
        return beyond.double().mean().item()

    @property
    def low_precision(self) -> bool:
        problem = self.expected.problem
        return problem.fp8 or problem.quantize is not None or self.precision.fp8


def _figures_of(comparisons: Sequence[Comparison]) -> list[dict[str, float]]:
    """Returns the figures of comparisons that share one `Expected`."""
    fused = comparisons[0].expected.fused
    found = fused.figures([c._fused_operands() for c in comparisons]) if fused else [None] * len(comparisons)
    plain = iter(_plain_figures([c for c, figures in zip(comparisons, found, strict=True) if not figures]))
    return [figures or next(plain) for figures in found]


def _plain_figures(comparisons: Sequence[Comparison], *, masked: bool = False) -> list[dict[str, float]]:
    reduced = [c._reduced(masked=masked or not c._may_skip_masking) for c in comparisons]
    numbers = iter(torch.stack([x for each in reduced for x in each.values()]).tolist() if reduced else ())
    found = []
    for c, names in zip(comparisons, reduced, strict=True):
        figures = c.expected.figures.get((c.name, c.precision), {}) | {"not_finite": 0.0}
        figures |= {name: next(numbers) for name in names}
        needs_masking = "not_finite" not in names and not all(map(math.isfinite, figures.values()))
        found += _plain_figures([c], masked=True) if needs_masking else [figures]
    return found


def _read_together(comparisons: Sequence[Comparison]) -> None:
    """Reads all their figures at once. The plain reference takes large tensors in turn, to save memory."""
    is_small = sum(c.got.numel() for c in comparisons) <= _TOGETHER_ELEMENTS
    if comparisons and (is_small or comparisons[0].expected.fused):
        for comparison, figures in zip(comparisons, _figures_of(comparisons), strict=True):
            comparison.figures = figures


Settings = Mapping[str, float]
Test = Callable[[Comparison, Settings], str]  # why the tensor fails, or ""


def _percentage(c: Comparison, s: Settings) -> str:
    share = c.share_beyond(s["fp8_atol"], s["fp8_rtol"], s.get("fp8_sigmas", 0.0))
    if not share <= s["fp8_share"]:
        return f"has {share:.2%} of its elements beyond the fp8 tolerance, where {s['fp8_share']:.2%} may be"
    return ""


def _default(c: Comparison, s: Settings) -> str:
    f = c.figures
    if f["not_finite"]:
        return f"has {f['not_finite']:,.0f} values that are not finite"
    if not f["sigmas"] <= s["sigmas"]:
        return f"errs by {f['sigmas']:.3g}x its rounding budget, where {s['sigmas']:g}x is allowed"
    # The baseline's largest error is one random draw, and in a small tensor often a lucky one. The largest eager σ
    # is what it is expected to be, so the limit never falls below that.
    pytorch = max(f["baseline_max"], f["largest_sigma"])
    if not (f["max_error"] <= s["factor"] * pytorch or f["fused_sigmas"] <= s["sigmas"] or math.isnan(pytorch)):
        return f"has {f['max_error'] / pytorch:.3g}x the error of plain PyTorch"
    # Rounding moves values; it does not turn every one of them into an exact zero.
    if c.name == "out" and f["value_norm"] == 0 and _truth_is_resolved(c):
        return "is all zeros"
    if (reach := c.reach_of_any_mean()) is not None and (beyond := int((c.error > reach).sum())):
        return f"has {beyond:,} values that are no weighted mean of V, in rows whose scores are too large to resolve"
    return _percentage(c, s) if c.low_precision else ""


def _truth_is_resolved(c: Comparison) -> bool:
    """Returns whether the truth stands out from what cancellation alone leaves over."""
    v = c.expected.problem.v
    return bool(v.numel() and c.truth.abs().max() > v.float().nan_to_num(0).abs().max() * 2.0**-12)


def _flash_attn(c: Comparison, s: Settings) -> str:
    factor = s["fp8_factor" if c.low_precision else "softcap_factor" if c.expected.problem.softcap else "factor"]
    limit = factor * c.figures["baseline_max"] + s["floor"]
    if not c.figures["max_error"] <= limit:
        return f"has an error of {c.figures['max_error']:.3g}; {factor:g}x PyTorch's allows {limit:.3g}"
    return ""


def _close(c: Comparison, atol: float, rtol: float) -> str:
    beyond = int((~(c.error <= atol + rtol * c.truth.abs())).sum())
    return f"has {beyond:,} elements beyond atol={atol:g}, rtol={rtol:g}" if beyond else ""


# (atol, rtol) in xformers' tests: forward, then backward.
_XFORMERS = {
    torch.float32: ((3e-4, 2e-5), (9e-4, 1e-4)),
    torch.float16: ((4e-3, 4e-4), (0.2, 2e-2)),
    torch.bfloat16: ((2e-2, 5e-3), (0.9, 0.1)),
}


def _xformers(c: Comparison, s: Settings) -> str:
    if c.name == "lse":
        return _close(c, 2e-4, 2e-4)
    return _close(c, *_XFORMERS.get(c.expected.problem.out_dtype, _XFORMERS[torch.float32])[c.name != "out"])


def _aiter(c: Comparison, s: Settings) -> str:
    if c.low_precision:
        return _percentage(c, s)
    tolerance = 0.1 if c.name == "out" and c.expected.problem.q_lens is not None else 1e-2
    return _close(c, tolerance, tolerance)


_FP8 = {"fp8_atol": 0.25, "fp8_rtol": 0.25, "fp8_share": 0.005}
_PRESETS: dict[str, tuple[Test, Settings]] = {
    "default": (_default, {"sigmas": SIGMAS, "factor": 2.0, **_FP8, "fp8_sigmas": 2.0}),
    "flash-attn": (_flash_attn, {"factor": 2.0, "softcap_factor": 3.0, "fp8_factor": 40.0, "floor": 3e-5}),
    "xformers": (_xformers, {}),
    "aiter": (_aiter, _FP8),
    "allclose": (lambda c, s: _close(c, s["atol"], s["rtol"]), {"atol": math.nan, "rtol": math.nan}),
}
RULES = tuple(_PRESETS)


@dataclass
class Verdict:
    measurements: dict[str, Measurement] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # tensor to reason
    doubt: str = ""  # why a pass proves nothing, if it does

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def reason(self) -> str:
        return "; ".join(f"{name} {why}" for name, why in self.failures.items())


@dataclass(frozen=True)
class Rule:
    """A preset and its settings, written `default` or, for example, `allclose,atol=1e-2,rtol=1e-2`."""

    name: str = "default"
    overrides: tuple[tuple[str, float], ...] = ()

    @classmethod
    def parse(cls, text: str) -> Rule:
        name, *pairs = (part.strip() for part in text.lower().replace(":", ",").split(","))
        name = name.replace("_", "-")
        if name not in _PRESETS:
            raise UsageError(f"unknown rule {name!r}; {suggest(name, _PRESETS)}")
        rule = cls(name, tuple(_read_setting(name, pair) for pair in pairs if pair))
        if any(map(math.isnan, rule.settings.values())):
            raise UsageError("the allclose rule needs both tolerances, as in allclose,atol=1e-2,rtol=1e-2")
        return rule

    @cached_property
    def settings(self) -> Settings:
        # The stock fp8 tolerances presume values near 1, so they spare elements that rounding alone can take past
        # them. Tolerances that a user sets hold as written.
        literal = {"fp8_sigmas": 0.0} if any(key in _FP8 for key, _ in self.overrides) else {}
        return {**_PRESETS[self.name][1], **literal, **dict(self.overrides)}

    def judge(
        self, got: Outputs, expected: Expected, precision: Precision = EAGER, names: Iterable[str] | None = None
    ) -> Verdict:
        """Judges the named tensors of `got`, by default all that it has. They are in the problem's shapes."""
        verdict, tensors, settings = Verdict(), got.tensors(), self.settings
        names = list(tensors if names is None else names)
        waiting = {
            name: Comparison(name, tensors[name], expected, precision) for name in names if tensors[name].numel()
        }
        _read_together(list(waiting.values()))
        for name in names:
            if (comparison := waiting.pop(name, None)) is None:
                verdict.measurements[name] = Measurement(ok=True)
                continue
            if reason := _PRESETS[self.name][0](comparison, settings):
                verdict.failures[name] = reason
            verdict.measurements[name] = _measurement(comparison, {**_FP8, **settings}, ok=not reason)
            expected.figures[name, precision] = comparison.figures
        return verdict

    def passes(self, name: str, got: Tensor, expected: Expected, precision: Precision = EAGER) -> bool:
        return not got.numel() or not _PRESETS[self.name][0](Comparison(name, got, expected, precision), self.settings)

    def passes_zeros(self, name: str, expected: Expected, precision: Precision) -> bool:
        """Returns whether zeros would pass. An earlier verdict on the same tensor usually shows that they would not."""
        earlier = expected.figures.get((name, precision))
        if self.name == "default" and earlier and earlier["truth_sigmas"] > self.settings["sigmas"]:
            return False
        return self.passes(name, torch.zeros_like(getattr(expected.truth, name)), expected, precision)

    def once(self, question: Callable[..., T], expected: Expected, *args: Hashable) -> T:
        """Returns `question(self, expected, *args)`, cached with the reference. It must not depend on a backend."""
        key = (question, self, *args)
        if key not in expected.answers:
            expected.answers[key] = question(self, expected, *args)
        return expected.answers[key]


class Answer(NamedTuple):
    """A kernel's outputs, in the problem's shapes, and what they are held to."""

    got: Outputs
    expected: Expected
    precision: Precision = EAGER
    names: Sequence[str] | None = None  # the tensors to judge; None: all that `got` has


def judge(rule: Rule, answers: Sequence[Answer]) -> list[Verdict]:
    """Returns the verdict on each answer. Runs, the pytest fixture, the assertion and `attncheck judge` all use it."""
    verdicts = [rule.judge(*answer) for answer in answers]
    for answer, verdict in zip(answers, verdicts, strict=True):
        if verdict.ok and (decoy := _passing_decoy_for(rule, answer, verdict.measurements)):
            verdict.doubt = f"proves nothing: {decoy} would pass too"
    return verdicts


def _passing_decoy_for(rule: Rule, answer: Answer, names: Collection[str]) -> str:
    decoy = rule.once(_passing_decoy, answer.expected, answer.precision) if "out" in names else ""
    gradients = tuple(name for name in GRADIENTS if name in names)
    if not decoy and len(gradients) > 0:
        zeros_pass: bool = rule.once(_zero_gradients_pass, answer.expected, answer.precision, gradients)
        return "all-zero gradients" if zeros_pass else ""
    return decoy


def _zero_gradients_pass(rule: Rule, expected: Expected, precision: Precision, names: tuple[str, ...]) -> bool:
    truth = expected.truth.tensors()
    passes = all(rule.passes_zeros(name, expected, precision) for name in names)
    return passes and any(truth[name].any() for name in names)


def _passing_decoy(rule: Rule, expected: Expected, precision: Precision) -> str:
    problem, truth = expected.problem, expected.truth.out
    if not truth.numel() or not problem.k.numel():
        return ""
    if rule.passes_zeros("out", expected, precision) and decoys.is_wrong(torch.zeros_like(truth), expected):
        return "an all-zero output"
    mean = decoys.mean_of_v(expected)
    return "the mean of V" if rule.passes("out", mean, expected, precision) and decoys.is_wrong(mean, expected) else ""


def _read_setting(rule: str, pair: str) -> tuple[str, float]:
    key, _, text = (part.strip() for part in pair.partition("="))
    known = _PRESETS[rule][1]
    if key not in known:
        raise UsageError(f"the {rule} rule has no setting {key!r}" + (f"; {suggest(key, known)}" if known else ""))
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf or (key == "sigmas" and not value):
        raise UsageError(f"rule setting {key}: expected a number that is not negative, got {text!r}")
    return key, value


def _rounded(x: float) -> float | None:
    return float(f"{x:.4g}") if math.isfinite(x) else None


def _ratio(a: float, b: float) -> float | None:
    return _rounded(a / b) if b else None


def _measurement(c: Comparison, settings: Settings, *, ok: bool) -> Measurement:
    f = c.figures
    norms = f["value_norm"] * f["truth_norm"]
    return Measurement(
        ok=ok,
        max_error=_rounded(f["max_error"]),
        mean_error=_rounded(f["mean_error"]),
        pytorch_error=_rounded(f["baseline_max"]),
        max_ratio=_ratio(f["max_error"], f["baseline_max"]),
        mean_ratio=_ratio(f["mean_error"], f["baseline_mean"]),
        sigmas=_rounded(f["sigmas"]),
        fused_sigmas=_rounded(f["fused_sigmas"]),
        cosine=round(f["dot"] / norms, 7) if 0 < norms < math.inf else None,
        bias=_ratio(f["dot"] - f["truth_norm"] ** 2, f["truth_norm"] ** 2),
        share=_rounded(c.share_beyond(settings["fp8_atol"], settings["fp8_rtol"])) if c.low_precision else None,
        worst=None if ok else c.worst(),
    )
