"""The types of `report.json` and `results.jsonl`.

JSON has no NaN or infinity: a figure that is not finite is stored as null, and the result's reason says so.
"""

from typing import Literal

from msgspec import Struct, field

from attncheck.text import count

FORMAT = 1

# A known-fault file turns a fault into `known` and a pass into `fixed`. `Result.observed` keeps the original.
Status = Literal["pass", "fail", "unsupported", "error", "crash", "timeout", "skipped", "known", "fixed"]
FAULTS = ("fail", "error", "crash", "timeout")
LOSSES = ("crash", "timeout")  # the faults that cost a worker
PASSED = ("pass", "fixed")
JUDGED = (*PASSED, "known", *FAULTS)
INSIDE_LIMIT = "inside_limit"  # the code of a result that was skipped because its limit crashes or hangs
TOO_SLOW = "too_slow"  # of one whose launch was too much work for Triton's interpreter
TENSORS = ("out", "lse", "dq", "dk", "dv", "dbias", "dsinks")


class Measurement(Struct, omit_defaults=True, gc=False):
    """How far one tensor is from the float64 truth."""

    ok: bool
    max_error: float | None = None
    mean_error: float | None = None
    pytorch_error: float | None = None  # the baseline's largest error
    max_ratio: float | None = None  # max_error over the baseline's
    mean_ratio: float | None = None  # mean_error over the baseline's
    sigmas: float | None = None  # the worst element's error in units of its σ; the default rule allows 6
    fused_sigmas: float | None = None  # the same for the `fused` class, which grades the backend
    cosine: float | None = None
    bias: float | None = None  # signed relative error along the truth: 0.01 means 1% too large
    share: float | None = None  # fp8: the share of elements beyond the percentage tolerance
    worst: tuple[int, ...] | None = None  # (batch, position, head, channel); for the LSE (batch, head, position)


class Picture(Struct, omit_defaults=True):
    """A small map of a failure, at most 64 by 64 cells."""

    kind: Literal["error", "mask"]
    title: str
    rows: str  # what the vertical axis counts, such as "query"
    columns: str
    shape: tuple[int, int]  # of the matrix that the cells summarise
    # One character for each cell. error: "0" is within the limit, "1" to "9" is over it by up to 2^n (9: or more),
    # "x" is not finite. mask: "0" hidden, "1" visible, "+" seen but should be hidden, "-" missed.
    cells: list[str]


class Result(Struct, omit_defaults=True):
    """The outcome of one check of one backend on one case."""

    backend: str
    case: str
    check: str
    status: Status
    reason: str = ""  # one line, for every status but `pass`; on a pass, a remark
    measurements: dict[str, Measurement] = {}  # by tensor, one of `TENSORS`
    figures: dict[str, float | None] = {}  # what else the check measured, such as `keep_rate`
    location: str = ""  # where the wrong elements are, and their pattern
    cause: str = ""  # short key of the hypothesis that fits, such as `padding_keys`
    diagnosis: str = ""  # the cause in words
    pictures: list[Picture] = []
    smallest: str = ""  # id of the smallest case found to fail in the same way
    script: str = ""  # standalone reproducer, relative to the run's folder
    traceback: str = ""
    kernel: str = ""  # what was really dispatched, where that can be known
    order_dependent: bool = False  # a crash or hang that did not recur in a fresh worker
    harness_fault: bool = False  # attncheck itself failed; the status is `skipped` and the run exits 2
    observed: Status | None = None
    known: str = ""  # the reason given in the known-faults file
    flaky: bool = False  # the known fault varies from run to run, so a baseline says nothing of its kind or size
    differs: str = ""  # how a fault differs from the known one that is listed for its case
    seconds: float = 0.0
    # The reason, for programs. Of an error: the exception's type. Else `malformed` (an output of the wrong form),
    # `in_place` (most of an input was overwritten), `proves_nothing`, `out_of_memory`, `inside_limit`, or empty.
    code: str = ""
    finding: int = 0  # of a fault: the place of its finding in `Report.findings`, from 1
    context: str = ""  # how the call that failed differs from an ordinary one; the reason begins with it too

    @property
    def key(self) -> tuple[str, str, str]:
        return self.backend, self.case, self.check


class Finding(Struct, omit_defaults=True):
    """One fault of one backend, across cases and checks."""

    backend: str
    kind: Literal["bug", "limit"]  # a limit: wrong on the whole of a class that a kernel may fairly leave out
    selector: str  # of the cases that show it; empty if it was not isolated, or if every case does
    cause: str  # as `Result.cause`, if it was confirmed; else empty
    results: int  # how many it explains
    example: Result  # with the diagnosis, the smallest case and the script; it may come from an experiment
    isolated: bool = False  # the selector held in experiments
    checks: list[str] = []  # of its results
    family: str = ""  # of a limit: its group of fair classes, such as `tiles`
    words: str = ""  # of a limit: the inputs in it


class BackendInfo(Struct, omit_defaults=True):
    name: str  # as in results
    spec: str  # what to pass to --backend
    unavailable: str = ""  # why it could not run, and how to install it
    versions: dict[str, str] = {}  # of the library behind it
    precision: str = ""  # the declared class; empty if none was declared
    conventions: dict[str, str] = {}  # declared or probed: layout, causal alignment, LSE form...
    notes: list[str] = []  # for the user, such as parameters that were left untested
    source_hash: str = ""
    missing_library: str = ""  # the module to install, if its absence is why the backend is unavailable
    limits: dict[str, str] = {}  # those of its contract: selector to remark


class Environment(Struct, omit_defaults=True):
    device: str = ""  # "cpu" or "cuda"
    hardware: str = ""
    platform: str = ""
    versions: dict[str, str] = {}  # attncheck, python, torch, triton, cuda, cudnn...


class RunInfo(Struct, omit_defaults=True):
    config: str = ""
    rule: str = "default"
    seed: int = 0
    select: str = ""
    checks: list[str] = []  # --check; empty if the suite's own were run
    assume: str = ""
    args: dict[str, str] = {}  # --arg
    suite_hash: str = ""  # of all cases and checks, before sharding
    shard: tuple[int, int] | None = None  # (I, N), I from 1
    stopped: str = ""  # why the run is partial: "interrupted", "--max-failures"...; empty if it is whole
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    contract: str = ""  # its path
    precision: str = ""  # --precision


class Report(Struct):
    format: int = FORMAT
    environment: Environment = field(default_factory=Environment)
    run: RunInfo = field(default_factory=RunInfo)
    backends: list[BackendInfo] = []
    summary: dict[str, int] = {}  # status to count
    warnings: list[str] = []
    results: list[Result] = []
    warning_codes: dict[str, str] = {}  # by a warning's text, for those that are derived from the results
    findings: list[Finding] = []  # by backend, bugs first

    @property
    def ok(self) -> bool:
        """Whether `attncheck run` would exit 0."""
        return not (self.obstacles or self.run.stopped or any(result.status in FAULTS for result in self.results))

    @property
    def obstacles(self) -> list[str]:
        """Lists the reasons why the run did not do what was asked. A backend's faults are not among them."""
        problems = []
        if broken := sum(result.harness_fault for result in self.results):
            problems.append(f"attncheck itself failed on {count(broken, 'result')}")
        available = [info.name for info in self.backends if not info.unavailable]
        names = dict.fromkeys([*available, *(result.backend for result in self.results)])
        if self.run.stopped:
            if not any(result.status in FAULTS for result in self.results):
                problems.append(f"the run stopped early ({self.run.stopped})")
        elif not names:
            problems.append("no backend could run")
        elif not self.run.shard:  # a shard may hold none of a narrow backend's cases; the merged report is checked
            judged = {result.backend for result in self.results if result.status in JUDGED}
            problems += [f"no case was judged for {name}" for name in names if name not in judged]
        return problems
