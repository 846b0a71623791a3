"""Digests of the shipped suites: each case's id and checks, in order."""

import hashlib

from attncheck.cases.config import load_suite, shipped_names


def summarise(name):
    lines = [f"{case.id} {' '.join(work.checks)}" for case, work in load_suite(name).cases.items()]
    return {"cases": len(lines), "digest": hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]}


def current():
    return {name: summarise(name) for name in shipped_names()}
