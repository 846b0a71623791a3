"""Finds what changed between two reports, and whether that is a regression."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from attncheck.cases import Selector
from attncheck.cases.checks import checks_for
from attncheck.results.growth import Growth, grown
from attncheck.results.ids import case_of, cost_of
from attncheck.results.merge import shard_of
from attncheck.results.model import FAULTS, INSIDE_LIMIT, JUDGED, PASSED, TOO_SLOW, Report, Result
from attncheck.results.separate import Separator
from attncheck.results.summary import tallies
from attncheck.results.symptom import worsening
from attncheck.text import count, figure, one_line, without_numbers

_FAULTY = (*FAULTS, "known")
REGRESSIONS = ("WORSE", "LOST", "GREW", "WIDER")  # labels of the changes that fail the gate, new faults aside


@dataclass(frozen=True)
class Change:
    """One backend, case and check in both reports. None stands for a result that is missing."""

    backend: str  # as the new report names it
    case: str
    check: str
    old: Result | None
    new: Result | None
    growth: Growth | None = None
    worsening: str = ""  # how a fault got worse


@dataclass(frozen=True)
class Setting:
    """A convention, version or option that differs between the two runs."""

    name: str
    old: str
    new: str

    def __str__(self) -> str:
        return one_line(f"{self.name}: {self.old or 'none'} -> {self.new or 'none'}")


@dataclass
class Diff:
    new_failures: list[Change] = field(default_factory=list)
    lost: list[Change] = field(default_factory=list)  # passed, and is now unsupported, skipped or missing
    grown: list[Change] = field(default_factory=list)  # still passes, with a larger error
    fixes: list[Change] = field(default_factory=list)
    steady: list[Change] = field(default_factory=list)  # passes in both, with no larger error
    conventions: list[Setting] = field(default_factory=list)
    environment: list[Setting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    still_failing: int = 0  # and no worse
    worse: list[Change] = field(default_factory=list)  # a fault in both, now of a worse kind or size
    loosened: list[Setting] = field(default_factory=list)  # a precision with an extra that the baseline's lacks

    @property
    def regressed(self) -> bool:
        return bool(self.new_failures or self.worse or self.lost or self.grown or self.loosened)

    @property
    def verdict(self) -> str:
        worse = f"{len(self.worse):,} worse, " if self.worse else ""
        worse += f"{count(len(self.loosened), 'wider precision')}, " if self.loosened else ""
        return (
            f"{'Regressed' if self.regressed else 'No regression'}: {count(len(self.new_failures), 'new failure')}, "
            f"{worse}{len(self.lost):,} lost, {len(self.grown):,} less accurate, {len(self.fixes):,} fixed, "
            f"{self.still_failing:,} still failing, {len(self.steady):,} still passing"
        )


def diff(old: Report, new: Report) -> Diff:
    found = Diff()
    names = _renaming(old, new)
    found.notes += [f"comparing {before} in the old report with {after} in the new" for before, after in names.items()]
    if new.run.stopped:
        found.notes.append(f"the new run stopped early ({new.run.stopped})")
    before = {(names.get(r.backend, r.backend), r.case, r.check): r for r in old.results}
    passing = []
    for result in new.results:
        change = Change(*result.key, before.pop(result.key, None), result)
        was = change.old.status if change.old else "missing"
        if change.old and result.status in _FAULTY and was in _FAULTY:
            if not result.flaky and (how := worsening(change.old, result)):
                found.worse.append(Change(*result.key, change.old, result, worsening=how))
            else:
                found.still_failing += 1
        elif result.status in FAULTS and change.old and change.old.code == INSIDE_LIMIT:
            found.still_failing += 1
        elif result.status in FAULTS:
            found.new_failures.append(change)
        elif result.status in PASSED and was in _FAULTY:
            found.fixes.append(change)
        elif result.status in PASSED and was in PASSED:
            passing.append(change)
        elif was in PASSED and result.status not in JUDGED and result.code != TOO_SLOW:
            found.lost.append(change)
    asked = _asked_of(new)
    found.lost += [Change(*key, r, None) for key, r in before.items() if r.status in PASSED and asked(r)]

    growths = grown([(change.old, change.new) for change in passing if change.old and change.new])
    found.steady = [change for index, change in enumerate(passing) if index not in growths]
    for index, growth in sorted(growths.items()):
        same = passing[index]
        found.grown.append(Change(same.backend, same.case, same.check, same.old, same.new, growth))
    _compare_settings(old, new, names, found)
    return found


def _renaming(old: Report, new: Report) -> dict[str, str]:
    before, after = ([tally.info.name for tally in tallies(report)] for report in (old, new))
    return {before[0]: after[0]} if len(before) == len(after) == 1 and before != after else {}


def _asked_of(report: Report) -> Callable[[Result], bool]:
    """Returns a test of whether a result lies in the part of the suite that this run was asked for."""
    select, shard, checks = Selector(report.run.select), report.run.shard, tuple(report.run.checks)

    def asked(result: Result) -> bool:
        if shard and shard_of(result.case, shard[1]) != shard[0]:
            return False
        case = case_of(result.case) if select.text or checks else None
        if case is None:
            return True
        return select.matches(case) and (not checks or result.check in checks_for(case, checks))

    return asked


def _differences(prefix: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Setting]:
    for name in {**old, **new}:
        if old.get(name, "") != new.get(name, ""):
            yield Setting(prefix + name, old.get(name, ""), new.get(name, ""))


def _surroundings(report: Report) -> dict[str, str]:
    environment, run = report.environment, report.run
    return {
        "device": environment.device,
        "hardware": environment.hardware,
        "platform": environment.platform,
        **environment.versions,
        "config": run.config,
        "rule": run.rule,
        "seed": str(run.seed),
        "--assume": run.assume,
        **{f"--arg {name}": value for name, value in run.args.items()},
    }


def _compare_settings(old: Report, new: Report, names: dict[str, str], found: Diff) -> None:
    found.environment += _differences("", _surroundings(old), _surroundings(new))
    earlier = {names.get(info.name, info.name): info for info in old.backends if not info.unavailable}
    for info in new.backends:
        if (was := earlier.get(info.name)) is None:
            continue
        if info.unavailable:
            found.notes.append(f"{info.name} is no longer available: {info.unavailable}")
            continue
        conventions = ({**each.conventions, "precision": each.precision} for each in (was, info))
        if set(info.precision.split("+")[1:]) - set(was.precision.split("+")[1:]):
            found.loosened.append(Setting(info.name, was.precision or "eager", info.precision))
        builds = ({**each.versions, "source": each.source_hash} for each in (was, info))
        found.conventions += _differences(f"{info.name} ", *conventions)
        found.environment += _differences(f"{info.name} ", *builds)


@dataclass(frozen=True)
class DiffEntry:
    """Changes of one kind, in words."""

    label: str
    gates: bool
    backend: str
    check: str
    extent: str
    detail: str
    case: str  # an example


def entries(changes: Diff) -> list[DiffEntry]:
    """Returns an entry for each group of similar changes. Those that fail the gate come first."""
    kinds = {
        "NEW": changes.new_failures,
        "WORSE": changes.worse,
        "LOST": changes.lost,
        "GREW": changes.grown,
        "FIXED": changes.fixes,
    }
    alike: dict[tuple[str, str, str, str], list[Change]] = defaultdict(list)
    for label, listed in kinds.items():
        for change in listed:
            alike[label, change.backend, change.check, _kind(label, change)].append(change)
    steady: dict[tuple[str, str], list[str]] = {(backend, check): [] for _, backend, check, _ in alike}
    for change in changes.steady:
        steady.get((change.backend, change.check), []).append(change.case)
    ids = {change.case for listed in alike.values() for change in listed}.union(*steady.values())
    separator = Separator(sorted(ids))

    found = [
        DiffEntry(
            "WIDER", True, one_line(each.name), "precision", "every case", one_line(f"{each.old} -> {each.new}"), ""
        )
        for each in changes.loosened
    ]
    for (label, backend, check, _), listed in alike.items():
        where = separator.separate([change.case for change in listed], separator.set_of(steady[backend, check]))
        extent = count(len(listed), "case") + (f" with {where.text}" if where.text else "")
        example = min(listed, key=lambda change: (-change.growth.ratio if change.growth else 0, cost_of(change.case)))
        texts = (backend, check, extent, _detail(label, example), example.case)
        found.append(DiffEntry(label, label != "FIXED", *(one_line(text, 500) for text in texts)))
    return found


def _kind(label: str, change: Change) -> str:
    if label in ("GREW", "FIXED") or change.new is None:
        return ""
    if change.worsening:
        return without_numbers(change.worsening)
    return change.new.status + ("" if change.new.status == "fail" else without_numbers(change.new.reason))


def _detail(label: str, change: Change) -> str:
    if change.worsening:
        return change.worsening
    if growth := change.growth:
        factor = f"{figure(growth.ratio)}x" if growth.old else "from zero"
        return f"mean error of {growth.tensor} grew {factor}: {growth.old:.3g} -> {growth.new:.3g}"
    old, new = (result.status if result else "missing" for result in (change.old, change.new))
    reason = change.new.reason if change.new and label != "FIXED" else ""
    return f"{old} -> {new}" + (f": {reason}" if reason else "")
