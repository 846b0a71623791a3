"""Runs one case in this process, for `attncheck repro`."""

import dataclasses
import math
import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from attncheck.checks.trial import BackendError
from attncheck.disk import write_atomically
from attncheck.errors import CannotJudge, Unsupported, UsageError
from attncheck.inputs import Outputs, Problem
from attncheck.inputs.storage import Malformed
from attncheck.report.failure import describe_failure
from attncheck.results.model import FAULTS, LOSSES, Report, Result
from attncheck.results.summary import finish
from attncheck.run.plan import make_plan
from attncheck.run.recorder import run_info
from attncheck.run.session import setup_of
from attncheck.run.settings import Settings
from attncheck.search.causes import with_bad_access
from attncheck.search.engine import OutOfTime, Search
from attncheck.search.shrinking import shrink
from attncheck.text import one_line
from attncheck.workers.drivers import InProcessDriver
from attncheck.workers.executor import Executor
from attncheck.workers.messages import DeviceLost, Job
from attncheck.workers.supervisor import only_gpu

_SHRINK_SECONDS = 60.0


class Reproduction:
    def __init__(self, settings: Settings) -> None:
        self._plan = make_plan(settings)
        (self._spec,), ((case, work),) = self._plan.specs, self._plan.core.items()
        self._job = Job(self._spec.name, case, work.checks)
        os.environ.update(self._spec.entry.env)
        if settings.device.startswith("cuda:"):
            os.environ.update(only_gpu(int(settings.device[5:])))
        # Whoever asks for one case wants to see it fail, and why, even if the fault is a known one.
        setup = dataclasses.replace(setup_of(self._plan, [self._spec]), known=[], diagnosis_seconds=math.inf)
        self._executor = Executor(setup)
        self._info = self._executor.describe(self._spec)
        if self._info.unavailable:
            raise UsageError(f"backend {self._spec.name} is not available: {self._info.unavailable}")
        self._trial = self._executor.trial(self._job)

    def run(self, *, shrink: bool = False, script: Path | None = None) -> Report:
        report = Report(environment=self._executor.environment()[0], run=run_info(self._plan), backends=[self._info])
        for check in self._job.checks:
            try:
                report.results.append(self._executor.check(self._trial, self._job, check))
            except DeviceLost as error:
                report.results.append(self._job.result(check, "crash", str(error)))
                break
        first = next((i for i, result in enumerate(report.results) if result.status in FAULTS), None)
        if first is not None and (shrink or script):
            report.results[first] = self._investigated(report.results[first], shrink, script)
        elif script:
            report.warnings.append("no script was written, since nothing failed")
        return finish(report)

    def _investigated(self, fault: Result, shrinks: bool, script: Path | None) -> Result:
        """Returns the fault with its smallest case and its script, as far as they were asked for."""
        search = Search(InProcessDriver(self._executor, self._spec.name), _SHRINK_SECONDS)
        if shrinks and fault.status not in LOSSES:
            fault = replace(fault, smallest=shrink(search, fault).id)
            with suppress(OutOfTime):
                fault = with_bad_access(search, fault)
        if script and (source := search.script(replace(fault, case=fault.smallest or fault.case))):
            write_atomically(script, source.encode())
            fault = replace(fault, script=str(script))
        return fault

    def describe(self, report: Report) -> str:
        def text(result: Result) -> str:
            if result.status in FAULTS:
                return "\n".join(
                    filter(None, (describe_failure(result, self._info, report.run), _clean(result.traceback)))
                )
            lines = [one_line(f"{result.status.upper()}  {result.backend}  {result.check}   {result.reason}").rstrip()]
            for name, m in result.measurements.items():
                if m.max_error is not None:
                    ratio = "" if m.max_ratio is None else f", {m.max_ratio:.2g}x PyTorch's"
                    lines.append(f"  {name:<8}  error {m.max_error:.3g}{ratio}, {m.sigmas:.2g} sigma")
            return "\n".join(lines + [_clean(result.traceback)] * result.harness_fault)

        return "\n".join([*map(text, report.results), *map(one_line, report.warnings)])

    def tensors(self) -> tuple[Problem, Outputs]:
        trial = self._trial
        try:
            return trial.problem, trial.training_outputs if trial.has_gradients else trial.inference_outputs
        except (Unsupported, CannotJudge, Malformed, BackendError) as error:
            raise UsageError(f"nothing to save: the backend gave no output ({error})") from None


def _clean(text: str) -> str:
    return "\n".join(line if line.isprintable() else one_line(line) for line in text.splitlines())
