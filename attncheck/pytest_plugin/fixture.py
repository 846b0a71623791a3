"""What the `attncheck_case` fixture gives a test. Unlike a suite's, such a test runs its kernel in pytest's process."""

from functools import cached_property

import pytest
import torch
from torch import Tensor

from attncheck.budget.precision import Precision
from attncheck.cases import Case
from attncheck.diagnose import explain
from attncheck.errors import UsageError
from attncheck.expected import Expected
from attncheck.inputs import Call, Outputs, Problem, build_problem, gather, store
from attncheck.inputs.storage import Malformed
from attncheck.pytest_plugin.options import option, slot_of
from attncheck.report.failure import as_text, measured
from attncheck.run.settings import Settings
from attncheck.text import one_line
from attncheck.tolerance import Answer, Rule, judge


class CaseUnderTest:
    def __init__(self, case: Case, config: pytest.Config) -> None:
        self.case = case
        self._rule = Rule.parse(option(config, "rule") or "default")
        self._device = _device(Settings(device=option(config, "device") or "auto").device, slot_of(config).number)
        self._call: Call | None = None

    def __repr__(self) -> str:
        return self.case.id

    @cached_property
    def _problem(self) -> Problem:
        return build_problem(self.case, self._device)

    def inputs(self, *, layout: str = "bshd", gradients: bool = False) -> Call:
        """Fresh tensors, indexed (batch, sequence, head, dim) and laid out in memory as `layout`, "bshd" or "bhsd".

        With `gradients` they require grad, and the call has `do`, the gradient of the output.
        """
        if layout not in ("bshd", "bhsd"):
            raise UsageError(f"layout is 'bshd' or 'bhsd', got {layout!r}")
        if gradients and self._problem.do is None:
            pytest.skip("this case has no backward")
        self._call = store(self._problem, self.case, layout, gradients=gradients)
        return self._call

    def assert_close(self, out: Tensor, *, lse: Tensor | None = None, precision: str = "eager") -> None:
        """Asserts that `out`, indexed like the queries, answers the last `inputs()` up to legitimate rounding.

        If those asked for gradients, this runs the backward from `do` and judges the gradients too. The test is
        skipped if a trivial wrong answer would pass too.
        """
        __tracebackhide__ = True
        if self._call is None:
            raise UsageError("call inputs() before assert_close()")
        call, heading = self._call.replace(return_lse=lse is not None), f"FAIL  {self.case.id}"
        try:
            got = gather(_with_gradients(Outputs(out, lse), call), call, self._problem)
        except Malformed as error:
            raise AssertionError(as_text(heading, [("reason", str(error))])) from None
        expected = Expected(self._problem if call.do is not None else self._problem.replace(do=None))
        allowed = Precision.parse(precision)
        (verdict,) = judge(self._rule, [Answer(got, expected, allowed)])
        if not verdict.ok:
            diagnosis = explain(got, expected, self._rule, allowed)
            lines = [(name, measured(verdict.measurements[name])) for name in verdict.failures]
            lines += [("where", diagnosis.location), ("cause", diagnosis.text)]
            raise AssertionError(as_text(heading, [(label, one_line(text)) for label, text in lines if text]))
        if verdict.doubt:
            pytest.skip(verdict.doubt)


def _with_gradients(outputs: Outputs, call: Call) -> Outputs:
    """An output of the wrong shape is left for `gather` to refuse."""
    out, inputs = outputs.out, call.differentiable()
    if call.do is None or not isinstance(out, Tensor) or out.shape != call.do.shape:
        return outputs
    if not out.requires_grad:
        raise Malformed("gradients were asked for, but out is not attached to the inputs' graph")
    gradients = torch.autograd.grad(out, list(inputs.values()), call.do, allow_unused=True)
    return outputs.replace(**dict(zip(inputs, gradients, strict=True)))


def _device(asked: str, slot: int) -> torch.device:
    """xdist's workers take the GPUs in turn."""
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    index = int(asked[5:] or slot % max(count, 1))
    if index >= count:
        raise UsageError(f"device {asked} was asked for, but torch {torch.__version__} sees no such GPU")
    torch.cuda.set_device(index)  # Triton launches on the current device
    return torch.device("cuda", index)
