"""Judges a kernel whenever one of its files is saved, and works out what has changed."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from attncheck.errors import UsageError
from attncheck.results.model import FAULTS, Finding, Report, Result
from attncheck.run.plan import Plan, make_plan
from attncheck.run.settings import Settings
from attncheck.warm.engine import Engine
from attncheck.workers import shipping
from attncheck.workers.loaded_files import signature

_MAX_SUSPECTS = 20  # earlier bugs that are tried first
_QUIET_MS = 20  # without a further change, after which a save is taken to be over
_LOOK_MS = 500  # between looks at the files, for a save that came just before the watcher started
_NOT_FOR_WATCHING = ("out", "baseline", "write_known", "write_contract", "shard", "resume", "ray", "max_failures")


@dataclass(frozen=True)
class Round:
    """One verdict, and how it differs from those before it."""

    saved: list[str]  # the files that led to it
    report: Report | None = None
    error: str = ""  # why there is no report
    new: list[Finding] = field(default_factory=list)
    mended: list[Finding] = field(default_factory=list)


def require_watchable(settings: Settings) -> None:
    for name in _NOT_FOR_WATCHING:
        if getattr(settings, name):
            option = f"--{name.replace('_', '-')}"
            raise UsageError(f"--watch cannot be used with {option}: it stops at the first bug and writes no files")
    if len(specs := make_plan(settings).specs) != 1:
        raise UsageError(f"--watch judges one backend, and there are {len(specs)}; name one with --backend")


class Watch:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._suite: object = None  # what the findings below were found with
        self._open: dict[object, Finding] = {}  # not yet seen to be mended
        self._suspects: list[Result] = []  # the latest first
        self.files: dict[str, str] = {}  # with their signatures when the last verdict began

    def rounds(self) -> Iterator[Round]:
        """Yields a verdict now, and another after each save."""
        saved: list[str] = []
        while True:
            yield self._judge(saved)
            saved = self._wait_for_a_save()

    def _judge(self, saved: list[str]) -> Round:
        settings, plan = self._settings, None
        self.files = {path: signature(path) for path in self.files}
        self._watch(_signed([settings.config, settings.contract, *settings.known]))
        try:
            plan = make_plan(settings)
            self._watch(_signed([plan.contract, *plan.suite.known, plan.specs[0].text.rpartition(":")[0]]))
            self._forget_another_suite(plan)
            avoided = ";".join(each.selector for each in self._open.values() if each.kind == "limit")
            judgement = self._engine.judge(plan, self._suspects, avoided)
        except UsageError as error:
            self._watch_imports(plan)
            return Round(saved, error=str(error))
        self._watch(judgement.files)
        if not judgement.files:
            self._watch_imports(plan)
        return self._compared(judgement.report, saved)

    def _watch(self, files: Mapping[str, str]) -> None:
        self.files = {**{os.path.abspath(path): text for path, text in files.items()}, **self.files}

    def _watch_imports(self, plan: Plan | None) -> None:
        """Adds the files that a kernel's source imports, since it did not live to say which it loaded."""
        if plan:
            self._watch(_signed(list(shipping.local_files(shipping.references(plan.specs) | plan.case_files))))

    def _forget_another_suite(self, plan: Plan) -> None:
        if (suite := (plan.suite_hash, plan.select.text)) != self._suite:
            self._suite, self._open, self._suspects = suite, {}, []

    def _compared(self, report: Report, saved: list[str]) -> Round:
        found = {_identity(finding): finding for finding in report.findings}
        new = [finding for identity, finding in found.items() if identity not in self._open]
        gone = {identity: finding for identity, finding in self._open.items() if identity not in found}
        mended = {identity: finding for identity, finding in gone.items() if _is_mended(finding, report)}
        self._open = {identity: each for identity, each in (self._open | found).items() if identity not in mended}
        bugs = [finding.example for finding in report.findings if finding.kind == "bug"]
        suspects = {(suspect.case, suspect.check): suspect for suspect in bugs + self._suspects}
        self._suspects = list(suspects.values())[:_MAX_SUSPECTS]
        return Round(saved, report, new=new, mended=list(mended.values()))

    def _wait_for_a_save(self) -> list[str]:
        """Returns the files whose contents have changed. Folders are watched, since editors replace files."""
        from watchfiles import watch

        if not (folders := {folder for folder in map(os.path.dirname, self.files) if os.path.isdir(folder)}):
            raise UsageError("there is no file to watch: give --backend FILE.py:FUNC")
        options = {"step": _QUIET_MS, "rust_timeout": _LOOK_MS, "yield_on_timeout": True, "recursive": False}
        events = watch(*folders, watch_filter=lambda _, path: path in self.files, **options)  # type: ignore[arg-type]
        while not (saved := [path for path, text in self.files.items() if signature(path) != text]):
            next(events)
        return saved


def _signed(paths: list[object]) -> dict[str, str]:
    """Returns the signatures of those that are files."""
    return {str(path): text for path in paths if path and (text := signature(str(path)))}


def _identity(finding: Finding) -> object:
    return finding.selector if finding.kind == "limit" else (finding.example.case, finding.example.check)


def _is_mended(finding: Finding, report: Report) -> bool:
    """Returns whether a finding that the report lacks is gone. A verdict that stopped early may not have reached it."""
    statuses = [r.status for r in report.results if (r.case, r.check) == _identity(finding)]
    if finding.kind == "limit" or not statuses:
        return not report.run.stopped
    return statuses[0] not in FAULTS
