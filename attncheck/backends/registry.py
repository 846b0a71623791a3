"""Makes a backend from its spec: imports it, probes it if it is a bare function, and sets it up."""

import pickle
from typing import Any

import torch

from attncheck.backends import interpreted
from attncheck.backends.base import Backend, validate_declarations
from attncheck.backends.function import from_callable, without_gpu
from attncheck.backends.function.prober import Announce
from attncheck.backends.global_state import GlobalState
from attncheck.backends.paired import Paired
from attncheck.backends.refusal import describe
from attncheck.backends.spec import BackendSpec
from attncheck.errors import Unsupported, UsageError
from attncheck.loading import load_object

__all__ = ["BackendSpec", "load_backend"]


def load_backend(spec: BackendSpec, device: torch.device, announce: Announce = lambda call, topic: None) -> Backend:
    """Returns the backend, set up. Raises `Unsupported` if it is not available, `UsageError` if a user's is broken.

    `announce` is told when a user's code has been imported, and then before each call that probes it.
    """
    state = GlobalState()
    with state.applied():
        backend = _load(spec, device, announce)
    vars(backend)["_global_state"] = state
    return backend


def _load(spec: BackendSpec, device: torch.device, announce: Announce) -> Backend:
    if not spec.built_in:
        backend = _instance(_import(spec), spec, announce)
        announce(0, "setup")
        try:
            return _prepared(backend, device)
        except (Unsupported, UsageError):
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"backend {spec.text} failed in setup: {describe(error)}") from error
    if "+" in spec.text:
        return _prepared(Paired(*(_load(BackendSpec.parse(n), device, announce) for n in spec.text.split("+"))), device)
    try:
        return _prepared(_instance(load_object(spec.entry.target), spec, announce), device)
    except Unsupported:
        raise
    except (Exception, SystemExit) as error:  # a missing or broken library must never break a run
        cause = error.__cause__ if isinstance(error, UsageError) and error.__cause__ else error
        raise Unsupported(describe(cause) + (f"; {spec.entry.install}" if spec.entry.install else "")) from error


def _import(spec: BackendSpec) -> Any:
    def load() -> Any:
        return pickle.loads(spec.pickled) if spec.pickled else load_object(spec.text)

    if not interpreted.enabled():
        return load()
    with without_gpu.answering():
        try:
            return load()
        except UsageError as error:
            # It may have imported Triton and asked its driver at once, or have made a tensor on the GPU.
            if not without_gpu.stand_in_for_tritons_driver() and not without_gpu.NO_CUDA.search(str(error)):
                raise
        with without_gpu.CudaMeansCpu():
            return load()


def _instance(target: Any, spec: BackendSpec, announce: Announce) -> Backend:
    if isinstance(target, type) and issubclass(target, Backend):
        return target()
    if isinstance(target, Backend):
        return target
    return from_callable(target, spec, announce)


def _prepared(backend: Backend, device: torch.device) -> Backend:
    validate_declarations(backend)
    if device.type not in backend.devices:
        raise Unsupported(f"runs on {' or '.join(backend.devices)}, not on {device.type}")
    backend.device = device
    backend.setup()
    validate_declarations(backend)
    return backend
