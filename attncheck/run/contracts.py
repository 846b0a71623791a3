"""Holds a run's backends to a contract, and drafts a contract from a run's report."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from attncheck.backends.spec import BackendSpec
from attncheck.budget.precision import Precision
from attncheck.errors import UsageError, within
from attncheck.report.failure import effect_of
from attncheck.results.contract import Terms, extras_named, load_contract
from attncheck.results.departures import departure_of
from attncheck.results.model import BackendInfo, Report
from attncheck.run.settings import read_literal


def under_contract(specs: Sequence[BackendSpec], path: Path) -> list[BackendSpec]:
    """Returns the specs with their terms. One backend is held to a contract of one, whatever their names."""
    listed = load_contract(path)
    own = [_terms_of(spec, listed) for spec in specs]
    if len(specs) == len(listed) == 1:
        own = [listed[0]]
    if not any(own):
        raise UsageError(
            f"{path} is a contract of {', '.join(terms.name for terms in listed)}, and this run has none of them"
        )
    with within(path):
        return [_held_to(spec, terms) if terms else spec for spec, terms in zip(specs, own, strict=True)]


def _terms_of(spec: BackendSpec, listed: Sequence[Terms]) -> Terms | None:
    """Returns the terms under the backend's name, its text, or the name that the CLI gives its file and function."""
    names = (spec.name, spec.text, spec.text.rpartition("/")[2])
    return next((terms for name in names for terms in listed if terms.name == name), None)


def names_any(path: Path, specs: Sequence[BackendSpec]) -> bool:
    listed = load_contract(path)
    return any(_terms_of(spec, listed) for spec in specs)


def _held_to(spec: BackendSpec, terms: Terms) -> BackendSpec:
    with within(f"{terms.name}: precision"):
        precision = terms.precision and str(Precision.parse(terms.precision))
    args = {name: read_literal(value) if isinstance(value, str) else value for name, value in terms.args.items()}
    return dataclasses.replace(
        spec,
        args={**args, **spec.args},
        conventions=terms.conventions or spec.conventions,
        precision=spec.precision or precision,
        limits=terms.limits,
    )


def drafted(report: Report, specs: Sequence[BackendSpec]) -> list[Terms]:
    """Returns the terms of each backend that ran."""
    by_name = {spec.name: spec for spec in specs}
    return [_terms(info, by_name[info.name], report) for info in report.backends if not info.unavailable]


def _terms(info: BackendInfo, spec: BackendSpec, report: Report) -> Terms:
    findings = [finding for finding in report.findings if finding.backend == info.name]
    limits = {each.selector: f"{each.words}: {effect_of(each.example)}" for each in findings if each.kind == "limit"}
    named = (word for each in findings if each.cause for word in extras_named(each.example.diagnosis))
    allowed = ["fused", *(info.precision or "eager").split("+")]
    # An adapter declares its conventions itself, and a guess is not worth holding a function to.
    was_probed = info.conventions.get("probe", "crashed") != "crashed"
    conventions = {key: word for key, word in info.conventions.items() if was_probed and key != "precision"}
    args = {name: _written(value) for name, value in spec.args.items()}
    offered = [word for word in dict.fromkeys(named) if word not in allowed]
    meant = dict.fromkeys(filter(None, (departure_of(each, info) for each in findings if conventions)))
    return Terms(info.name, info.precision, {**spec.limits, **limits}, args, conventions, offered, list(meant))


def _written(value: object) -> object:
    """Returns an argument as TOML can hold it. Text is read as `--arg` reads it."""
    is_plain = isinstance(value, bool | int | float) or (isinstance(value, str) and read_literal(value) == value)
    return value if is_plain else repr(value)
