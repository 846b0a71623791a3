"""Runs a case again under the checked interpreter: in this process if it interprets already, or else in a new one."""

import dataclasses
import gc
import os
import pickle
import signal
import subprocess
import sys

import torch

from attncheck.backends import interpreted
from attncheck.backends.registry import load_backend
from attncheck.backends.spec import BackendSpec
from attncheck.cases import Selector
from attncheck.cases.checks import CHECKS
from attncheck.checks import Trial, run_check

_SECONDS = 10.0  # for the checked runs of one case
_START_SECONDS = 20.0  # for a new process to import torch and the kernel
_MAX_PROCESSES = 3  # for one backend; each costs seconds, and later failures mostly lead to the same line
_BOOT = "import sys, pickle; sys.path[:] = pickle.load(sys.stdin.buffer); import {0}; {0}.main()"
_RIGHT_WHEN_INTERPRETED = (
    "it is right under Triton's interpreter, so suspect the compiler, a race or the GPU's rounding"
)
_NOT_UNDER_TEST = ("triton.", "torch.", "attncheck.fused_ref.")


class AccessFinder:
    """Remembers, for each backend, how many more processes it may start."""

    def __init__(self) -> None:
        self._processes: dict[str, int] = {}

    def find(self, trial: Trial, spec: BackendSpec, check: str, *, crashed: bool = False) -> str:
        """Returns the first line of a Triton kernel that touches memory which it should not, or "". It never raises."""
        try:
            if not _may_launch_triton(trial, spec):
                return ""
            if interpreted.enabled():
                return _first_bad_access(trial, check, crashed) or ""
            if not (left := self._processes.get(spec.name, _MAX_PROCESSES)):
                return ""
            self._processes[spec.name] = 0  # stays so if the backend does not run there
            if (found := _in_new_process(trial, spec, check, crashed)) is not None:
                self._processes[spec.name] = left - 1
            return found or ""
        except Exception:  # it relies on the interpreter's internals, and the verdict must stand without it
            return ""


def _may_launch_triton(trial: Trial, spec: BackendSpec) -> bool:
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        return False
    if spec.built_in:
        return "triton" in trial.backend.packages
    kernels = (x for x in gc.get_objects() if issubclass(type(x), jit.KernelInterface) and hasattr(x, "fn"))
    return any(not str(kernel.fn.__module__).startswith(_NOT_UNDER_TEST) for kernel in kernels)


def _first_bad_access(trial: Trial, check: str, crashed: bool) -> str | None:
    from attncheck.diagnose.memory.culprit import first_bad_access  # imports Triton

    return first_bad_access(trial, check, _SECONDS, crashed=crashed)


def _in_new_process(trial: Trial, spec: BackendSpec, check: str, crashed: bool) -> str | None:
    """Triton chooses between compiling and interpreting when it is imported, so this process cannot do both."""
    probed = dataclasses.replace(spec, conventions=trial.backend.conventions())
    finished = subprocess.run(
        [sys.executable, "-B", "-P", "-c", _BOOT.format(__name__)],
        input=pickle.dumps(sys.path) + pickle.dumps((probed, trial.case, trial.assume.text, check, crashed)),
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        timeout=_START_SECONDS + _SECONDS,
        check=True,
    )
    return pickle.loads(finished.stdout)


def main() -> None:
    signal.alarm(int(_START_SECONDS + _SECONDS) + 1)  # ends it even if its parent is gone
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # the kernel may print
        spec, case, assume, check, crashed = pickle.load(sys.stdin.buffer)
        trial = Trial(load_backend(spec, torch.device("cpu")), case, assume=Selector(assume))
        found = _first_bad_access(trial, check, crashed)
        is_right = found == "" and CHECKS[check].is_direct and run_check(trial, check).status == "pass"
        pickle.dump(_RIGHT_WHEN_INTERPRETED if is_right else found, answer)
    os._exit(0)  # tearing torch down takes a second
