"""Splits a suite into shards, and joins their reports."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from attncheck.cases.rng import stable_hash
from attncheck.disk import explained, write_atomically
from attncheck.errors import UsageError
from attncheck.results.findings import concatenated
from attncheck.results.known import settle_shards
from attncheck.results.model import BackendInfo, Report
from attncheck.results.summary import finish
from attncheck.text import one_line

_MAX_NAMED = 10  # shards in one message


def shard_of(case_id: str, n: int) -> int:
    """Returns which of `n` shards, counted from 1, holds the case."""
    return stable_hash("shard", case_id) % n + 1


def merge(reports: Sequence[Report]) -> Report:
    """Joins shards into the report of the whole run. Each must be given once, be complete and have the same setup."""
    shards = _in_order(reports)
    first = shards[0]
    for number, shard in enumerate(shards[1:], 2):
        ours, theirs = _setup(first), _setup(shard)
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                values = f"{ours.get(name) or 'none'} in shard 1, {theirs.get(name) or 'none'} in shard {number}"
                raise UsageError(one_line(f"cannot merge: the shards differ in {name}: {values}"))
    results, findings = concatenated(shards)
    key, times = _most_common(" ".join(result.key) for result in results)
    if times > 1:
        raise UsageError(one_line(f"cannot merge: {key} has {times} results"))

    hardware = " + ".join(dict.fromkeys(shard.environment.hardware for shard in shards))
    run = replace(
        first.run,
        shard=None,
        started=min(shard.run.started for shard in shards),
        seconds=max(shard.run.seconds for shard in shards),
    )
    joined = Report(
        environment=replace(first.environment, hardware=hardware),
        run=run,
        backends=[_joined(info, shards) for info in first.backends],
        warnings=[warning for shard in shards for warning in shard.warnings],
        warning_codes={text: code for shard in shards for text, code in shard.warning_codes.items()},
        results=results,
        findings=findings,
    )
    return finish(settle_shards(joined))


def side_by_side(reports: Sequence[Report]) -> Report:
    """Joins runs on different backends, such as libraries that cannot be installed together, into one report."""
    first, backends = reports[0], []
    for position, report in enumerate(reports, 1):
        ours, theirs = ((r.run.suite_hash, r.run.rule, r.environment.device) for r in (first, report))
        if ours != theirs:
            raise UsageError(f"cannot merge: report {position} has another suite, rule or device than the first")
        run = report.run
        parts = {"--select": run.select, "--assume": run.assume, "--shard": run.shard and "/".join(map(str, run.shard))}
        notes = [f"ran with {option} {value}" for option, value in parts.items() if value]
        notes += [f"its run stopped early ({run.stopped})"] if run.stopped else []
        # Each backend keeps the versions that it ran with, where they are not the first report's.
        versions = dict(report.environment.versions.items() - first.environment.versions.items())
        available = (info for info in report.backends if not info.unavailable)
        backends += [replace(i, notes=i.notes + notes, versions=versions | i.versions) for i in available]
    name, times = _most_common(info.name for info in backends)
    if times > 1:
        raise UsageError(one_line(f"cannot merge: {name} is in {times} of the reports"))
    stopped = next((report.run.stopped for report in reports if report.run.stopped), "")
    run = replace(first.run, select="", assume="", shard=None, stopped=stopped)
    results, findings = concatenated(reports)
    return finish(Report(environment=first.environment, run=run, backends=backends, results=results, findings=findings))


def _most_common(texts: Iterable[str]) -> tuple[str, int]:
    return next(iter(Counter(texts).most_common(1)), ("", 0))


def _in_order(reports: Sequence[Report]) -> list[Report]:
    if not reports:
        raise UsageError("cannot merge: no report was given")
    by_number: dict[int, Report] = {}
    totals = set()
    for position, report in enumerate(reports, 1):
        if report.run.shard is None:
            raise UsageError(f"cannot merge: report {position} is not a shard; it was run without --shard")
        number, total = report.run.shard
        totals.add(total)
        if len(totals) > 1:
            raise UsageError(
                f"cannot merge: the suite was split in different ways, into {min(totals)} and {max(totals)}"
            )
        if not 1 <= number <= total:
            raise UsageError(f"cannot merge: there is no shard {number}/{total}")
        if number in by_number:
            raise UsageError(f"cannot merge: shard {number}/{total} is given twice")
        if report.run.stopped:
            problem = f"shard {number}/{total} is partial ({report.run.stopped})"
            raise UsageError(one_line(f"cannot merge: {problem}; finish it with --resume"))
        by_number[number] = report
    if len(by_number) < total:
        absent = [f"{n}/{total}" for n in range(1, min(total, len(by_number) + _MAX_NAMED) + 1) if n not in by_number]
        more = ", ..." if len(absent) < total - len(by_number) else ""
        raise UsageError(f"cannot merge: missing shard {', '.join(absent)}{more}")
    return [by_number[number] for number in sorted(by_number)]


def _setup(report: Report) -> dict[str, str]:
    """Returns what must be equal in every shard. The hardware's name and the platform may differ between machines."""
    run = report.run
    setup = {"the rule": run.rule, "the seed": str(run.seed), "--select": run.select, "--assume": run.assume}
    setup |= {f"--arg {name}": value for name, value in run.args.items()}
    setup |= {"the suite": run.suite_hash, "the device": report.environment.device}
    setup |= {f"the version of {name}": version for name, version in report.environment.versions.items()}
    available = [info for info in report.backends if not info.unavailable]
    setup["the backends"] = ", ".join(sorted(info.name for info in available))
    for info in available:
        setup |= {f"the source of {info.name}": info.source_hash, f"the precision of {info.name}": info.precision}
        setup |= {f"{info.name}'s version of {name}": version for name, version in info.versions.items()}
        setup |= {f"{info.name}'s {name}": value for name, value in info.conventions.items()}
        setup[f"the limits in the contract of {info.name}"] = "; ".join(info.limits)
    return setup


def _joined(info: BackendInfo, shards: list[Report]) -> BackendInfo:
    notes = (note for shard in shards for each in shard.backends if each.name == info.name for note in each.notes)
    return replace(info, notes=list(dict.fromkeys(notes)))


def copy_scripts(folders: Iterable[str | os.PathLike[str]], out: str | os.PathLike[str]) -> None:
    """Copies each shard's `repro/` files into the merged run's folder. A report's file stands for its folder."""
    scripts: dict[Path, bytes] = {}
    for folder in map(Path, folders):
        source = (folder.parent if folder.is_file() else folder) / "repro"
        with explained("read", source):
            for path in sorted(source.rglob("*")):
                if path.is_file() and not path.is_symlink() and "__pycache__" not in path.parts:
                    data = path.read_bytes()
                    if scripts.setdefault(path.relative_to(source), data) != data:
                        raise UsageError(f"cannot merge: {path} differs from another shard's file of that name")
    for name, data in scripts.items():
        write_atomically(Path(out) / "repro" / name, data)
