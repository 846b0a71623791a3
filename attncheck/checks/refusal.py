"""`refusal`: invalid or awkward input gives a right result or a clean exception, never a silent wrong value."""

from collections.abc import Iterator

import torch

from attncheck.checks.trial import BackendError, Outcome, Trial, first_failure
from attncheck.errors import Unsupported
from attncheck.inputs import Call, Outputs, gather

_AWKWARD_LAYOUTS = ("strided", "unaligned", "v_transposed")

Calls = Iterator[tuple[str, Call]]  # each with what is odd about it


def refusal(trial: Trial) -> Outcome:
    return refused_or_right(trial, _meaningless(trial), _unusual(trial))


def refused_or_right(trial: Trial, meaningless: Calls, unusual: Calls) -> Outcome:
    """Passes if every meaningless call raises, and every unusual one raises or gives the usual answer."""
    trial.require_right(trial.inference_outputs)
    return first_failure(_variants(trial, meaningless, unusual))


def _variants(trial: Trial, meaningless: Calls, unusual: Calls) -> Iterator[Outcome]:
    for what, call in meaningless:
        yield Outcome("pass") if _attempt(trial, call) is None else Outcome("fail", f"accepts {what} without an error")
    for what, call in unusual:
        if (outputs := _attempt(trial, call)) is None:
            continue
        outputs = Outputs(outputs.out.to(trial.inference_outputs.out))  # either input's dtype and device will do
        yield trial.agrees(gather(outputs, call, trial.problem), trial.inference_outputs, f"with {what} and no error")


def _attempt(trial: Trial, call: Call) -> Outputs | None:
    """Returns the outputs, or None if the backend raised. An exception that broke the device is raised again."""
    try:
        return trial.execute(call)
    except Unsupported:
        return None
    except BackendError as wrapped:
        if call.q.is_cuda:
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise wrapped from None
        return None


def _meaningless(trial: Trial) -> Calls:
    """Yields calls with no right result. Each is a view of a valid one, so that a careless kernel stays in bounds."""
    case = trial.case
    if case.kv_len > 2 and not case.shared_kv:
        call = trial.store()
        yield "K and V of unequal length", call.replace(v=call.v[:, : case.kv_len // 2 + 1])
    if case.kv_heads > 2 and case.heads % (case.kv_heads - 1) and case.layout not in ("3d", "5d"):
        call = trial.store()
        yield "KV heads that do not divide the query heads", call.replace(k=call.k[:, :, 1:], v=call.v[:, :, 1:])


def _unusual(trial: Trial) -> Calls:
    """Yields calls that a kernel may refuse, and that have the usual answer if it does not."""
    if not trial.case.fp8 and trial.case.dtype != "fp64":
        call = trial.store()
        yield (
            "K in a wider dtype than Q",
            call.replace(k=call.k.double() if trial.case.dtype == "fp32" else call.k.float()),
        )
    if trial.backend.device.type != "cpu":
        call = trial.store()
        yield "K on another device", call.replace(k=call.k.cpu())
    for layout in _AWKWARD_LAYOUTS:
        case = trial.variant(trial.problem, layout=layout)
        if case is not None and not trial.declined(case):
            yield f"layout={layout}", trial.store(case=case)
