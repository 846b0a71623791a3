"""Mistakes in the scores: the scale, and the terms that are added to them."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attncheck import ref
from attncheck.attention.block import Block
from attncheck.attention.formats.floats import spread
from attncheck.diagnose.evidence import Evidence, by_row
from attncheck.diagnose.excerpt import Intermediates, Prediction
from attncheck.diagnose.hypothesis import LEAST_CHANGE, Hypothesis, divided_by, given_mask, slab

_FIT_ROWS = 8
_FIT_OCTAVES = 8.0  # a fitted scale lies within this many doublings of the one asked for
_FIT_POINTS = 33  # in each round of the search, which narrows the range sixteenfold
_FIT_ROUNDS = 7  # enough for float32


def scales(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    asked, default = p.softmax_scale, p.q.shape[-1] ** -0.5
    if p.scale is not None and not math.isclose(asked, default):
        text = f"the default scale {default:.4g}: the scale {asked:.4g} that was asked for is ignored"
        yield Hypothesis("ignored_scale", text, p.replace(scale=None))
    usual = (
        (1.0, "the scale is missing"),
        (2 * asked, "it is doubled"),
        (asked / 2, "it is halved"),
        (asked**2, "it is squared, as if applied twice"),
        (asked / math.log(2), "it is multiplied by log2(e), as for exp2, and then given to exp"),
        (asked * math.log(2), "exp2 is used without the factor log2(e)"),
        (-asked, "its sign is flipped"),
        (1 / (asked or 1), "it is inverted"),
        (p.v.shape[-1] ** -0.5, "it comes from V's dimension"),
        (p.shape[1] ** -0.5, "it comes from the number of heads"),
    )
    tried = [asked, default]
    for scale, how in usual:
        if not any(math.isclose(scale, other) for other in tried):
            tried.append(scale)
            yield Hypothesis("scale", f"a scale of {scale:.4g} instead of {asked:.4g}: {how}", p.replace(scale=scale))


def fitted_scale(e: Evidence) -> Iterator[Hypothesis]:
    p, name = e.problem, e.targets[0]
    if e.backward or not p.softmax_scale:
        return
    sequence, row, head, _ = e.worst
    rows = slice(max(row + 1 - _FIT_ROWS, 0), row + 1)
    few = slab(p, sequence, rows)
    q, k, v, _ = ref.operands(few, torch.float64)
    block = Block.whole(few)
    exact = ref.exact_forward(block, q, k, v)
    raw, added = exact.raw[0, head], (exact.scores - exact.bent)[0, head]  # (n, Sk)
    z = 1 if exact.z is None else exact.z[0, head]
    got = by_row(name, e.wrong[name].value)[sequence, rows, head]
    judged = by_row(name, e.expected.judged(name))[sequence, rows, head]

    def misfit(factors: Tensor) -> Tensor:
        scores = factors[:, None, None] * raw
        for modifier in (modifier for modifier in few.modifiers if modifier.bends_scores):
            scores = torch.stack([modifier.apply(block, x.expand_as(exact.raw))[0, head] for x in scores])
        scores = scores + added
        lse = scores.logsumexp(-1, keepdim=True)
        lse = lse if p.sinks is None else torch.logaddexp(lse, p.sinks[head].double())
        predicted = lse if name == "lse" else ((scores - lse).exp().nan_to_num(0) * z) @ v[0, head // p.group]
        return torch.where(judged, predicted - got, 0).square().sum((1, 2))

    octave, span = 0.0, _FIT_OCTAVES
    for _ in range(_FIT_ROUNDS):
        octaves = octave + span * torch.linspace(-1, 1, _FIT_POINTS, dtype=torch.float64, device=raw.device)
        octave, span = float(octaves[misfit(octaves.exp2()).argmin()]), span * 2 / (_FIT_POINTS - 1)
    # At the ends of the range, any scale beyond would do as well.
    if abs(octave) < _FIT_OCTAVES - 1 and abs(2**octave - 1) > LEAST_CHANGE:
        scale = p.softmax_scale * 2**octave
        text = f"a scale of {scale:.4g} instead of {p.softmax_scale:.4g}: {2**octave:.5g} times the one asked for"
        yield Hypothesis("scale", text, p.replace(scale=scale))


def ignored_terms(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    for modifier in p.modifiers:
        text = f"attention without {modifier.words}: it is ignored"
        yield Hypothesis(f"ignored_{modifier.name}", text, p.without(modifier))


def partly_ignored_terms(e: Evidence) -> Iterator[Prediction]:
    """Yields each modifier as ignored in just the wrong rows, as when one path of a kernel lacks it."""
    if (x := e.excerpt) is None or e.backward:
        return
    t = x.terms
    for modifier in t.block.problem.modifiers:
        block = dataclasses.replace(t.block, problem=t.block.problem.without(modifier))
        out = torch.where(x.wrong_rows["out"], Intermediates(block, q=t.q, k=t.k, v=t.v).out, t.out)
        text = f"attention without {modifier.words} in the wrong rows: it is ignored there, and applied elsewhere"
        yield Prediction(f"ignored_{modifier.name}", text, {"out": out})


def misplaced_terms(e: Evidence) -> Iterator[Hypothesis]:
    p, scale = e.problem, e.problem.softmax_scale
    if (mask := given_mask(p)) is not None:
        text = "the boolean mask added to the scores as a bias of 0 and 1, which hides no key"
        bias = mask.float() if p.bias is None else p.bias.float() + mask
        yield Hypothesis("mask_as_bias", text, p.replace(mask=None, predicate=None, bias=bias, bias_grad=False))
    if scale > 0 and p.bias is not None:
        text = "the bias added before the scale, and so scaled with the scores"
        adjusted = {"dbias": divided_by(scale)} if p.bias_grad else {}
        yield Hypothesis("bias_before_scale", text, p.replace(bias=p.bias.double() * scale), adjusted=adjusted)
    if p.alibi is not None:
        text = "ALiBi added before the scale, and so scaled with the scores"
        yield Hypothesis("bias_before_scale", text, p.replace(alibi=p.alibi * scale))


def term_factors(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    for modifier in (m for m in p.modifiers if m.kind == "tensor" and m.value.is_floating_point()):
        factors = {
            "with its sign flipped": -1.0,
            "times log2(e)": 1 / math.log(2),
            "given to exp2 without the factor log2(e)": math.log(2),
        }
        if modifier.name == "sinks":
            factors["scaled with the scores"] = p.softmax_scale
        for how, factor in factors.items():
            changed = p.replace(**{modifier.name: modifier.value.double() * factor})
            yield Hypothesis(f"{modifier.name}_factor", f"{modifier.words} {how}", changed)


def missing_descales(e: Evidence) -> Iterator[Hypothesis]:
    p = e.problem
    if p.descales is None:
        return
    tensors = zip("qkv", (p.q, p.k, p.v), p.descales, strict=True)
    codes = {name: x / spread(descale, x) for name, x, descale in tensors}
    for names in ("qkv", "qk", "q", "k", "v"):
        text = f"the bare fp8 codes of {', '.join(names.upper())}: the descale is missing"
        yield Hypothesis("missing_descale", text, p.replace(**{name: codes[name] for name in names}))
