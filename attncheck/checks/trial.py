"""One backend on one case: how checks call the backend, and what they return."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attncheck import fused_ref
from attncheck.attention.tensors import bits
from attncheck.backends import interpreter_work
from attncheck.backends.base import Backend
from attncheck.backends.refusal import describe
from attncheck.budget.precision import Precision
from attncheck.cases import Case, Selector
from attncheck.errors import CannotJudge, Unsupported, is_out_of_memory
from attncheck.expected import Expected
from attncheck.inputs import Call, Outputs, Problem, build_problem, gather, store
from attncheck.inputs.storage import Malformed
from attncheck.results.model import Measurement, Status
from attncheck.tolerance import Rule, Verdict


class BackendError(Exception):
    """The backend raised something that is not a refusal."""

    def __init__(self, error: BaseException, remark: str = "") -> None:
        super().__init__(describe(error) + (f" ({remark})" if remark else ""))
        self.error = error


class _NanWatch(TorchFunctionMode):
    """Records whether a kernel tests for NaN and finds some. If its inputs were zeros, it made the NaN itself."""

    found_nan = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("isnan", "isfinite", "allclose", "isclose") and args:
            self.found_nan |= not torch.compiler.is_compiling() and bool(torch.as_tensor(args[0]).isnan().any())
        return func(*args, **kwargs or {})


@dataclass
class Outcome:
    status: Status
    reason: str = ""
    measurements: dict[str, Measurement] = field(default_factory=dict)
    figures: dict[str, float | None] = field(default_factory=dict)
    traceback: str = ""
    code: str = ""  # as `Result.code`
    context: str = ""  # as `Result.context`
    # For diagnosis: the outputs that were judged, and what they were judged against.
    got: Outputs | None = None
    expected: Expected | None = None

    @classmethod
    def of(cls, verdict: Verdict, got: Outputs, expected: Expected, context: str = "") -> "Outcome":
        """Returns the outcome of a verdict. `context` says under which conditions a failure came about."""
        if verdict.doubt:
            return cls("skipped", verdict.doubt, code="proves_nothing")
        if verdict.ok:
            return cls("pass", "", verdict.measurements, got=got, expected=expected)
        reason = f"{context}, {verdict.reason}" if context else verdict.reason
        return cls("fail", reason, verdict.measurements, context=context, got=got, expected=expected)


class CaseReference:
    """The problem and reference of one case. Trials of other backends, layouts and modes can use the same."""

    def __init__(self, case: Case, device: torch.device, *, worth_fusing: bool = False) -> None:
        self.case, self.device, self._worth_fusing = case.logical, device, worth_fusing

    @cached_property
    def problem(self) -> Problem:
        return build_problem(self.case, self.device, fused_ref.source_for(self.device, worth_fusing=self._worth_fusing))

    @cached_property
    def expected(self) -> Expected:
        return Expected(self.problem, self._worth_fusing)

    @cached_property
    def expected_forward(self) -> Expected:
        """The reference without gradients, which are two thirds of the cost."""
        return Expected(self.problem.replace(do=None), self._worth_fusing)


def without_dead_rows(expected: Expected, case: Case) -> Expected:
    """Returns the reference in which the rows that see no key are not judged, and get no gradient."""
    if expected.has_keys.all():
        return expected
    problem, dead = expected.problem, ~expected.has_keys.transpose(1, 2)
    # One number stands for the whole of a broadcast dO, so no part of it can be cleared.
    keep_do = problem.do is not None and case.do_layout != "broadcast"
    do = problem.do.masked_fill(dead[..., None], 0) if keep_do and problem.do is not None else None
    return Expected(problem.replace(ignore_rows=dead, do=do), expected.worth_fusing)


@dataclass(eq=False)
class Trial:
    backend: Backend
    case: Case
    rule: Rule = field(default_factory=Rule)
    assume: Selector = field(default_factory=Selector)  # the user's declared limits: no call is made outside them
    shared: CaseReference | None = None
    gradients_wanted: bool = True  # False where no check will judge them
    announce: Callable[[bool], None] = lambda inside: None  # told when the backend's code starts and ends
    tainted: bool = False  # set by a check that may have left this process unfit for more calls
    limits: dict[str, str] = field(default_factory=dict)  # selector to reason: no call is made inside them

    @cached_property
    def precision(self) -> Precision:
        return Precision.parse(self.backend.precision)

    @cached_property
    def expected(self) -> Expected:
        shared = self.shared or CaseReference(self.case, self.backend.device)
        return self.fitted(shared.expected if self.gradients_wanted else shared.expected_forward)

    @property
    def problem(self) -> Problem:
        return self.expected.problem

    def fitted(self, expected: Expected) -> Expected:
        """Returns the reference without the rows that see no key, if the backend declares those undefined."""
        return expected if self.backend.dead_output == "zero" else without_dead_rows(expected, self.case)

    def declined(self, case: Case, *, lse: bool = False, gradients: bool = False) -> str:
        if not self.assume.matches(case):
            return f"outside the declared limits: {self.assume}"
        listed = (reason for text, reason in self.limits.items() if Selector.cached(text).matches(case))
        return self.backend.unsupported(case, lse=lse, gradients=gradients) or next(listed, "")

    def require(self, case: Case, *, lse: bool = False, gradients: bool = False) -> None:
        if reason := self.declined(case, lse=lse, gradients=gradients):
            raise Unsupported(reason)
        if case.scores > self.backend.max_scores:
            raise CannotJudge(interpreter_work.TOO_LARGE)

    @cached_property
    def has_gradients(self) -> bool:
        """Whether a backward can be run and judged. A bare function shows that it has none only by refusing."""
        if self.declined(self.case, gradients=True) or self.problem.do is None:
            return False
        try:
            return self.training_outputs.dq is not None
        except (Unsupported, BackendError, Malformed):  # the `backward` check reports these
            return False

    @contextmanager
    def blamed(self, case: Case | None = None) -> Iterator[None]:
        """Runs the backend's code: what goes wrong in here, on the host or on the device, is the backend's doing."""
        self.announce(True)
        try:
            with self.backend._global_state.applied(), interpreter_work.bounded():
                yield
            if self.backend.device.type == "cuda":
                torch.cuda.synchronize(self.backend.device)
        except (CannotJudge, Malformed):
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise CannotJudge("the backend ran out of memory", "out_of_memory") from None
            with self.backend._global_state.applied():  # a bare function is called again to tell
                reason = isinstance(error, Exception) and self.backend.refusal(error, case or self.case)
            if reason:
                raise Unsupported(reason) from error
            raise BackendError(error) from None
        finally:
            self.announce(False)

    def store(self, problem: Problem | None = None, case: Case | None = None, **options: Any) -> Call:
        problem = problem or self.problem
        if options.get("gradients") and problem.do is None:
            raise CannotJudge("the gradient of undefined rows cannot be cleared from a broadcast dO")
        call = store(problem, case or self.case, self.backend.layout, **options)
        if not self.is_packed:
            return call
        with self.blamed(call.case):
            return self.backend.pack(call)

    @property
    def is_packed(self) -> bool:
        """Whether the backend gets this case's cache in a format of its own."""
        return self.case.cache != "none" and getattr(self.backend.pack, "__func__", None) is not Backend.pack

    def execute(self, call: Call, *, backward: bool = True) -> Outputs:
        """Returns the backend's own outputs for a call, with gradients if the call has a dO."""
        try:
            return self._execute(call, backward)
        except Unsupported as refusal:
            if refusal.__cause__ and not self.backend.compiles_per_shape and self._takes_other_values(call, backward):
                raise BackendError(refusal.__cause__, "it depends on the values, so it is no refusal") from None
            raise

    def _takes_other_values(self, call: Call, backward: bool) -> bool:
        """Returns whether a call that was turned down gets past the kernel's checks once its inputs are zeros."""
        for x in (call.q, call.k, call.v, call.do):
            if x is not None:
                bits(x).zero_()
        watch = _NanWatch()
        try:
            with watch:
                self._execute(call, backward)
        except (Unsupported, BackendError, CannotJudge, Malformed):
            return watch.found_nan
        return True

    def _execute(self, call: Call, backward: bool) -> Outputs:
        with self.blamed(call.case), torch.set_grad_enabled(call.do is not None):
            outputs = self.backend.forward(call)
            if not isinstance(outputs, Outputs) or not isinstance(outputs.out, torch.Tensor):
                raise Malformed("the backend returned no output tensor")
            if call.do is not None and backward:
                if outputs.out.shape != call.do.shape:
                    raise Malformed(f"out has shape {tuple(outputs.out.shape)}, expected {tuple(call.do.shape)}")
                outputs = self.backend.backward(call, outputs)
        return outputs

    def run(self, problem: Problem | None = None, case: Case | None = None, **options: Any) -> Outputs:
        """Calls the backend on fresh copies, and returns results in the problem's shapes. `options` go to `store`."""
        call = self.store(problem, case, **options)
        return gather(self.execute(call), call, problem or self.problem)

    def run_variant(self, problem: Problem, options: dict[str, Any] | None = None, **axes: Any) -> Outputs | None:
        """Runs a problem derived from this one, whose case differs in `axes`. None if the backend declines it."""
        options = options or {}
        case = self.variant(problem, **axes)
        if case is None or self.declined(case, lse="return_lse" in options, gradients=options.get("gradients", False)):
            return None
        try:
            return self.run(problem, case, **options)
        except Unsupported:
            return None

    def variant(self, problem: Problem, **axes: Any) -> Case | None:
        """Returns the case that describes a derived problem; None if there is no such case."""
        batch, _, q_len, kv_len = problem.shape
        derived: dict[str, Any] = {"batch": batch, "q_len": q_len, "kv_len": kv_len, "causal": problem.causal}
        if self.case.pages == "shared":  # derived values no longer have a prefix in common
            derived["pages"] = "shuffled"
        try:
            return self.case.replace(**derived | axes)
        except ValueError:
            return None

    @cached_property
    def inference_outputs(self) -> Outputs:
        """The output of an inference call: no gradients, no LSE."""
        return self.run()

    @cached_property
    def training_outputs(self) -> Outputs:
        """The output and gradients of a training call."""
        return self.run(gradients=True)

    def judge(self, got: Outputs, names: Iterable[str] | None = None, expected: Expected | None = None) -> Verdict:
        return self.rule.judge(got, expected or self.expected, self.precision, names)

    def require_right(self, got: Outputs) -> None:
        """Skips the check if an ordinary call is already wrong, since `forward` or `backward` reports that."""
        if not self.judge(got).ok:
            raise CannotJudge("an ordinary call is already wrong on this case")

    def agrees(self, got: Outputs, usual: Outputs, context: str) -> Outcome:
        """Passes if a call made in another way gives the usual bits or, failing that, still conforms."""
        if not differing(got, usual):
            return Outcome("pass")
        verdict = self.judge(got)
        if not verdict.ok:
            self.require_right(usual)
        return Outcome.of(verdict, got, self.expected, context)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def differing(a: Outputs, b: Outputs) -> list[str]:
    """Returns the names of the tensors that both have and that are not bitwise equal."""
    others = b.tensors()
    return [name for name, x in a.tensors().items() if name in others and not same_bits(x, others[name])]


def first_failure(outcomes: Iterable[Outcome | None]) -> Outcome:
    """Runs the parts of a check until one fails. A part that the backend declined is None."""
    figures: dict[str, float | None] = {}
    ran = False
    for outcome in outcomes:
        if outcome is not None:
            if outcome.status != "pass":
                return outcome
            figures, ran = figures | outcome.figures, True
    if not ran:
        raise Unsupported("declines every variant of the case that this check needs")
    return Outcome("pass", figures=figures)
