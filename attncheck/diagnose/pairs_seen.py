"""Explains a result by the mask that the kernel really applies, in its forward or in one part of its backward.

With Q = 0 no weight underflows. One-hot rows in V, K or dO then copy the matrix that multiplies them into the output,
dQ or dV, and an element is zero exactly where that pair of a query and a key was left out.
"""

import torch
from torch import Tensor

from attncheck.checks import Trial
from attncheck.checks.probes import probe_problem
from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.excerpt import Excerpt, Prediction, row_factors
from attncheck.diagnose.locate import spans
from attncheck.diagnose.mistakes import LEAKS
from attncheck.inputs import Problem

_MAX_CALLS = 32
_MAX_INTERPRETED_CALLS = 6
_READABLE = ("out", "dq", "dv")
_RESOLVED = 1e-3  # of the largest dS; a smaller one may round to zero


def _probe(x: Excerpt, name: str, first: int) -> Problem:
    """Returns a problem whose one-hot rows start at this key or, for dV, at this one of the group's queries."""
    probe = probe_problem(x.problem, first)
    if name == "out":
        return probe
    assert probe.do is not None
    like = probe.k if name == "dq" else probe.do
    row, head, channel = (torch.arange(size, device=like.device) for size in like.shape[1:])
    position = row[:, None] + (0 if name == "dq" else head % probe.group * x.rows.stop)
    one_hot = (position[..., None] == first + channel).to(like.dtype).expand_as(like)
    if name == "dv":
        return probe.replace(do=one_hot)
    generator = torch.Generator().manual_seed(0)  # with random V and dO, dS does not vanish
    v, do = (torch.randn(t.shape, generator=generator).to(t) for t in (probe.v, probe.do))
    return probe.replace(k=one_hot, v=v, do=do)


def _read_pairs(trial: Trial, x: Excerpt, name: str) -> Tensor | None:
    """Returns bool (G, n, m): the pairs that reach this result. None if they cannot be read."""
    t = x.terms
    count = t.q.shape[0] * t.q.shape[1] if name == "dv" else x.keys.stop
    starts = range(0, count, x.got[name].shape[-1])
    if len(starts) > (_MAX_INTERPRETED_CALLS if trial.backend.interpreted else _MAX_CALLS):
        return None
    parts = []
    for first in starts:
        probe = _probe(x, name, first)
        parts.append(x.cut(name, trial.run(probe, gradients=name != "out").tensors()[name]))
    given = torch.cat(parts, -1)[..., :count]
    if not given.isfinite().all():
        return None
    seen = (given[0].T.unflatten(0, t.q.shape[:2]) if name == "dv" else given) != 0
    if name == "dq":
        flat = t.replace(q=0 * t.q, v=x.cut("v", probe.v), do=x.cut("do", probe.do))  # type: ignore[arg-type]
        ds = (flat.dp - (flat.dp * t.visible).sum(-1, keepdim=True) / t.visible.sum(-1, keepdim=True)).abs()
        seen |= t.visible & (ds < _RESOLVED * ds.nan_to_num(0).max())
    return seen


def _describe(x: Excerpt, name: str, seen: Tensor) -> str:
    asked = x.terms.visible
    head = int((seen != asked).sum((1, 2)).argmax())
    seen, asked = (seen[head].T, asked[head].T) if name == "dv" else (seen[head], asked[head])
    rows = (seen != asked).any(-1).nonzero()[:, 0].tolist()
    subject, nouns, first = ("key", "queries", 0) if name == "dv" else ("query", "keys", x.rows.start)

    def example(row: int) -> str:
        met = f"{nouns} {spans(seen[row])}" if seen[row].any() else f"no {nouns}"
        return f"{subject} {first + row} meets {met} instead of {spans(asked[row])}"

    return ", ".join(map(example, dict.fromkeys((rows[0], rows[-1]))))


def _may_be_overwritten(e: Evidence) -> bool:
    """Returns whether only the first keys of later sequences are wrong, as a store past a sequence's end makes them."""
    if "dv" not in e.targets:
        return False
    wrong = e.wrong_rows("dv").any(-1)
    return bool(wrong[:, 0].any() and not wrong[0].any() and not wrong[:, 1:].any())


def under_mask_seen(trial: Trial, e: Evidence) -> list[Prediction]:
    """Returns the results under the mask that is read back from the kernel, if that is not the one asked for."""
    x, p = e.excerpt, e.problem
    if x is None or p.keep is not None or (e.backward and (p.shared_kv or not e.is_stored_plainly)):
        return []
    if _may_be_overwritten(e):
        return []
    masks = {name: _read_pairs(trial, x, name) for name in x.names if name in _READABLE}
    results, text = {}, ""
    for name in x.names:
        if (seen := masks.get(name, masks.get("dv", masks.get("dq")))) is None:
            return []
        results[name] = x.terms.replace(visible=seen).result(name)
        # Zeros alone are no evidence in a query's rows. In some keys' rows they show a loop over too few queries.
        shown = x.got[name] if name == "dv" else x.got[name] * x.wrong_rows[name]
        if not text and name in masks and (seen != x.terms.visible).any() and shown.any():
            text = f"a wrong mask or loop bound: {_describe(x, name, seen)}"
    if not text:
        return []
    if e.backward:
        return [Prediction("wrong_mask", text, results)]
    assert seen is not None
    # A row that a finite mask leaves without keys reads as seeing all of them, and gives the mean of V.
    out, mean = results["out"], x.terms.v.mean(1, keepdim=True)
    is_nearer = (x.got["out"] - mean).norm(dim=-1, keepdim=True) < (x.got["out"] - out).norm(dim=-1, keepdim=True)
    outs = [("wrong_mask", text, torch.where(seen.all(-1, keepdim=True) & is_nearer, mean, out))]
    outs += [each for leak in LEAKS for each in leak(x, seen)]
    # The padding of a tile cannot be read back. It adds only to the denominator, so that is left free.
    return [Prediction(cause, words, {"out": out * row_factors(x.got["out"], out)}) for cause, words, out in outs]
