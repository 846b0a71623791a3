"""The further requests that warm workers answer. Like the others, they can be pickled and hold no torch object."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from attncheck.errors import is_out_of_memory
from attncheck.search.engine import Observation
from attncheck.workers.messages import Job, Wanted
from attncheck.workers.requests import Observe, Request

if TYPE_CHECKING:
    from attncheck.workers.executor import Executor

_SEEDS = 3  # that the calls of `ObserveCaching` take in turn


@dataclass(frozen=True)
class Compute(Request[str]):
    """The keeper's worker writes a reference into the folder. The answer is why it could not, or ""."""

    wanted: Wanted
    folder: str

    def answer(self, executor: Executor) -> str:
        from attncheck.backends.refusal import describe
        from attncheck.warm import archive, references

        try:
            reference = references.compute(self.wanted, executor.device)
            archive.save(reference, os.path.join(self.folder, self.wanted.file_name))
        except Exception as error:
            return "out_of_memory" if is_out_of_memory(error) else describe(error)
        return ""


@dataclass(frozen=True)
class Prepare(Request[None]):
    """A worker that has no candidate yet opens its device and loads references. It may be asked again."""

    folder: str
    names: Sequence[str]

    def answer(self, executor: Executor) -> None:
        from attncheck.backends import interpreted
        from attncheck.warm.references import KeptTrials
        from attncheck.warm.rehearsal import rehearse

        if not isinstance(executor.make_trial, KeptTrials):
            executor.make_trial = KeptTrials(executor, self.folder)
            if executor.device.type == "cuda":
                rehearse(executor.setup)
            interpreted.launches()  # on a CPU, its first call patches Triton's interpreter
        executor.make_trial.preload(self.names)
        executor.prepare()


@dataclass(frozen=True)
class ObserveCaching(Observe):
    """Calls the kernel again and again with the shapes of the experiment's case, and with other values."""

    calls: int = _SEEDS

    def answer(self, executor: Executor) -> Observation:
        from attncheck.warm.cached_outputs import cached_outputs

        case, check = self.experiment.case, self.experiment.check
        cases = [case.replace(seed=case.seed + step) for step in range(_SEEDS)]
        jobs = [Job(self.backend, each, (check,), avoided=self.avoided) for each in cases]
        outcome = cached_outputs([executor.trial(job, gradients=False) for job in jobs], self.calls)
        result = jobs[0].result(
            check, outcome.status, outcome.reason, measurements=outcome.measurements, code=outcome.code
        )
        if outcome.code == "stale_output":
            result.cause, result.code = "cached_output", ""
            result.diagnosis = f"it returned the output of an earlier call, {outcome.reason.partition(',')[0]}"
        return Observation(result)
