"""Drives a bare function in this process."""

import cloudpickle
import torch

from attncheck.backends.function import from_callable
from attncheck.backends.spec import BackendSpec
from attncheck.cases import Case
from attncheck.checks import Trial, run_check

SMALL = "batch=2,heads=2,q_len=9,kv_len=9,dim=16"


def load(function, text="", **options):
    spec = BackendSpec("mine", text, b"" if text else cloudpickle.dumps(None), **options)
    backend = from_callable(function, spec)
    backend.device = torch.device("cpu")
    backend.setup()
    return backend


def case_of(changes):
    return Case.parse(
        ",".join({pair.partition("=")[0]: pair for pair in f"{SMALL},{changes}".split(",") if pair}.values())
    )


def outcome(backend, what=""):
    """`what` is "check:changes to the small case", or the changes alone for `forward`."""
    check, _, changes = what.rpartition(" ")
    return run_check(Trial(backend, case_of(changes)), check or "forward")


def assert_statuses(backend, **expected):
    """Each keyword is a status ("passes" for pass), and its value the checks and cases that get it, joined by ";"."""
    for status, text in expected.items():
        for what in text.split(";"):
            found = outcome(backend, what.lstrip())
            wanted = {"passes": "pass", "fails": "fail"}.get(status, status)
            assert found.status == wanted, (what, found.reason, found.traceback, backend.conventions())
