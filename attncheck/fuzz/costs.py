"""Asks a worker what a backend's calls cost, which decides how large and how varied the drawn cases are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from attncheck.cases import Case
from attncheck.workers.messages import Job
from attncheck.workers.requests import Request

if TYPE_CHECKING:
    from attncheck.workers.executor import Executor


@dataclass(frozen=True)
class Costs:
    """It follows from the backend and the device, and never from a clock, so that a seed repeats a run."""

    scores: int  # that an ordinary case may have, with a head size of up to 64
    rows: int  # of queries or of keys over all heads, likewise
    heads: int  # over all sequences, likewise
    longest: int  # sequence
    cases_per_variant: int = 1  # that are drawn, on average, before the next new variant of the kernel

    def allow(self, case: Case, factor: int = 1) -> bool:
        """Returns whether a case costs at most `factor` times what an ordinary one may."""
        width = max(case.dim, case.v_dim, 64) / 64
        rows = case.batch * max(case.heads * case.q_len, case.kv_heads * max(case.kv_len, case.page_size))
        shares = case.scores * width / self.scores, rows * width / self.rows, case.batch * case.heads / self.heads
        return max(shares) <= factor


# Each keeps an ordinary case to a few hundredths of a second, or a few tenths under the interpreter.
INTERPRETED = Costs(scores=2**15, rows=2**10, heads=8, longest=4500)
ON_A_CPU = Costs(scores=2**17, rows=2**12, heads=2**8, longest=20_000)
ON_A_GPU = Costs(scores=2**21, rows=2**15, heads=2**13, longest=140_000)
# A compilation takes as long as some dozens of cases do.
COMPILED = Costs(ON_A_GPU.scores, ON_A_GPU.rows, ON_A_GPU.heads, ON_A_GPU.longest, cases_per_variant=40)


@dataclass(frozen=True)
class ReadCosts(Request[Costs]):
    def answer(self, executor: Executor) -> Costs:
        backend = executor.trial(Job(self.backend, Case(), ())).backend
        if backend.interpreted:
            return INTERPRETED
        if backend.device.type == "cpu":
            return ON_A_CPU
        # Torch's kernels come compiled. Any library's or user's may be built when it is first called.
        may_compile = bool(backend.packages) or not executor.setup.specs[self.backend].built_in
        return COMPILED if may_compile and not backend.compiles_per_shape else ON_A_GPU
