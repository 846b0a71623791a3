"""Judges one output of a user's call, and puts the verdict into words."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from attncheck.budget.precision import Precision
from attncheck.diagnose import explain
from attncheck.errors import UsageError, is_out_of_memory
from attncheck.expected import Expected
from attncheck.inputs import Outputs, Problem
from attncheck.judge.arguments import Arguments
from attncheck.judge.fitting import Fitted, doubts, dtype_name
from attncheck.judge.mistakes import rereadings, try_reading
from attncheck.judge.reading import Reading
from attncheck.report.failure import Line, as_text, measured
from attncheck.text import count, figure, one_line
from attncheck.tolerance import Answer, Rule, Verdict, judge

# Causes that are conventions: two correct libraries can differ on them.
_CONVENTIONS = {"causal_alignment", "window_off_by_one", "scale", "ignored_scale", "bias_before_scale", "inverted_mask"}
_CONVENTIONS |= {"axes_swapped", "v_transposed", "k_transposed", "round_robin_heads", "lse_base_2", "empty_rows"}
_NEAR = 0.3  # relative distance from a candidate's truth; beyond it, the candidate's budget is not computed
_MAX_CPU_SCORES = 2**36  # 64 heads of 32,768 tokens


@dataclass
class Judgement:
    name: str
    verdict: Verdict
    lines: list[Line]
    got: Outputs | None = None
    expected: Expected | None = None
    convention: str = ""  # under which a failed output conforms, if there is one
    warnings: list[str] = field(default_factory=list)
    empty: bool = False  # nothing was judged, or the pass proves nothing
    is_undecided: bool = False  # it would have failed, but arguments that were not read may be the reason

    @property
    def ok(self) -> bool:
        return self.verdict.ok

    @property
    def status(self) -> str:
        return "FAIL" if not self.ok else "SKIP" if self.empty else "PASS"

    def __str__(self) -> str:
        lines = [*self.lines, *(("warning", warning) for warning in self.warnings)]
        return as_text(f"{self.status}  {self.name}", [(label, one_line(text)) for label, text in lines if text])


def on_device(given: Arguments, device: torch.device) -> Arguments:
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in given.items()}


class Judge:
    """Judges outputs of one problem. Those of one dtype share its reference."""

    def __init__(self, reading: Reading, *, precision: str = "", explain: bool = True) -> None:
        self.problem, self.explains = reading.problem, explain
        scores = self.problem.shape[1] * sum(queries * keys for queries, keys in self.problem.lengths)
        if scores > _MAX_CPU_SCORES and self.problem.q.device.type == "cpu":
            raise UsageError(
                f"this call has {scores:,} scores, and the limit on a CPU is {_MAX_CPU_SCORES:,}; judge fewer heads"
                " or queries at a time, or use a GPU"
            )
        self.rule = Rule.parse(reading.given.get("rule", "default"))
        self.precision = Precision.parse(reading.given.get("precision", precision))
        self._fitted: dict[tuple[torch.dtype, bool], Fitted] = {}

    def judgement(self, name: str, got: Outputs, given: Arguments | None = None) -> Judgement:
        """Judges `got`. With the user's arguments as `given`, a failure is tried under other descriptions too."""
        try:
            return self._judgement(name, got, given)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UsageError("out of memory for the reference; judge fewer sequences or heads at a time") from None

    def _judgement(self, name: str, got: Outputs, given: Arguments | None) -> Judgement:
        key = got.out.dtype, any(each.startswith("d") for each in got.tensors())
        if key not in self._fitted:
            self._fitted[key] = Fitted(self.problem if key[1] else self.problem.replace(do=None), got.out.dtype)
        fitted = self._fitted[key]
        got, expected = fitted.judged_part(got), fitted.expected
        (verdict,) = judge(self.rule, [Answer(got, expected, self.precision)])
        judgement = Judgement(
            name, verdict, list(_figures(verdict, self.rule)), got, expected, warnings=list(doubts(self.problem))
        )
        if verdict.ok:
            self._check_strength(judgement, expected)
        elif self.explains:
            self._explain(judgement, got, expected, given)
        judgement.lines += [("note", note) for note in fitted.notes]
        return judgement

    def _check_strength(self, judgement: Judgement, expected: Expected) -> None:
        """Marks a pass that proves nothing, and notes the rows that the budget does not limit."""
        if not expected.judged("out").any():
            judgement.empty, judgement.lines = True, []
            judgement.warnings.append("this proves nothing: no element of the output could be judged")
            return
        if doubt := judgement.verdict.doubt:
            judgement.empty = True
            judgement.warnings.append(f"this {doubt}")
        if rows := int(expected.budget(self.precision).unbounded_rows.any(1).sum()):
            note = (
                f"in {count(rows, 'row')} rounding alone can move scores by over 1, so only PyTorch's error is a limit"
            )
            judgement.lines.append(("note", note))

    def _explain(self, judgement: Judgement, got: Outputs, expected: Expected, given: Arguments | None) -> None:
        if given is not None and "out" in judgement.verdict.failures:
            for other in rereadings(given, self.problem):
                if self.conforms(given | other.changes):
                    judgement.convention = str(other)
                    judgement.lines.append(("cause", f"the output conforms with {other}"))
                    return
        diagnosis = explain(got, expected, self.rule, self.precision)
        judgement.convention = diagnosis.text if diagnosis.cause in _CONVENTIONS else ""
        judgement.lines += [
            ("where", diagnosis.location),
            ("cause", diagnosis.text or "none of the known mistakes fits"),
        ]
        if "out" in judgement.verdict.failures and self._wrong_only_without_keys(got, expected):
            hint = "only rows that see no key are wrong (they should be 0); if they are padding, pass ignore_rows"
            judgement.lines.append(("hint", hint))

    def conforms(self, given: Arguments) -> bool:
        """Returns whether the output conforms if the call is described by these arguments instead."""
        if (reading := try_reading(given)) is None:
            return False
        out = reading.outputs().out
        expected = Fitted(reading.problem.replace(do=None), out.dtype).expected
        judged, truth = expected.judged("out"), expected.truth.out
        near = (out - truth)[judged].norm() < _NEAR * truth[judged].norm()
        return bool(near) and self.rule.passes("out", out, expected, self.precision)

    def _wrong_only_without_keys(self, got: Outputs, expected: Expected) -> bool:
        dead = ~expected.has_keys.transpose(1, 2)[..., None]
        return bool(dead.any()) and self.rule.passes("out", got.out.masked_fill(dead, 0), expected, self.precision)


def _figures(verdict: Verdict, rule: Rule) -> Iterator[Line]:
    for name, m in verdict.measurements.items():
        if not m.ok and m.sigmas is None:
            yield name, verdict.failures[name]
        elif not m.ok:  # a reason that only cites the budget would repeat the figures
            over_budget = (m.sigmas or 0) > rule.settings.get("sigmas", torch.inf)
            yield name, measured(m) if over_budget else f"{verdict.failures[name]}; {measured(m)}"
        elif m.sigmas is not None:
            ratio = "" if m.max_ratio is None else f", {figure(m.max_ratio)}x PyTorch's"
            yield name, f"conforms: largest error {m.max_error:.3g}{ratio}; worst element {figure(m.sigmas)} sigma"


def describe(problem: Problem) -> str:
    """Returns the sizes and options as they were read, so that a wrong layout shows."""
    batch, heads, q_len, kv_len = problem.shape
    sizes = f"batch={batch},q_len={q_len},kv_len={kv_len},heads={heads},kv_heads={problem.k.shape[2]}"
    options = {"causal": problem.causal != "none" and problem.causal, "scale": problem.scale}
    shown = "".join(f",{name}={value}" for name, value in options.items() if value)
    return f"{dtype_name(problem.dtype)},{sizes},dim={problem.q.shape[3]}{shown}"
