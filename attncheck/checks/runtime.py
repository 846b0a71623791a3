"""`stream`, `graph`, `compile` and `checkpoint`: the kernel behaves inside torch's machinery."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from attncheck.backends.refusal import describe
from attncheck.checks import dropout
from attncheck.checks.probes import seed_generators
from attncheck.checks.trial import BackendError, Outcome, Trial, first_failure
from attncheck.errors import CannotJudge, Unsupported
from attncheck.inputs import Call, Outputs, gather

_DELAY_CYCLES = 100_000_000  # about 50 ms: far longer than the host needs to launch a kernel


def _late_inputs(trial: Trial) -> tuple[Call, Callable[[], None]]:
    """Returns a call with a wrong V, and a function that writes the right one into it."""
    if trial.backend.device.type != "cuda":
        raise CannotJudge("needs a GPU")
    call, real = trial.store(trial.problem.with_values(-trial.problem.v)), trial.store()
    # A broadcast tensor cannot be written through all of its heads at once.
    at = (..., slice(1), slice(None)) if trial.case.layout == "broadcast" else ...

    def fill() -> None:
        call.v[at].copy_(real.v[at])
        if call.v_new is not None and real.v_new is not None:
            call.v_new.copy_(real.v_new)

    return call, fill


def stream(trial: Trial) -> Outcome:
    call, fill = _late_inputs(trial)
    usual = trial.inference_outputs
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        trial.execute(call)  # a stream's first allocations synchronise the device, which would hide the fault
        torch.cuda._sleep(_DELAY_CYCLES)
        fill()
        outputs = trial.execute(call)
    return trial.agrees(gather(outputs, call, trial.problem), usual, "on a side stream whose inputs arrive late")


@contextmanager
def _optional(trial: Trial, check: str) -> Iterator[None]:
    """Turns an exception under graph capture or compilation into a refusal, unless the backend promised to work.

    A crash of the compiler on code that it had traced stays an error.
    """
    try:
        with trial.blamed():
            yield
    except BackendError as wrapped:
        if check in trial.backend.promises or type(wrapped.error).__name__ == "InductorError":
            raise
        raise Unsupported(describe(wrapped.error)) from None


def graph(trial: Trial) -> Outcome:
    call, fill = _late_inputs(trial)
    usual = trial.inference_outputs
    side, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        trial.execute(call)
    trial.tainted = True  # a capture that fails leaves the allocator and the generator in capture mode
    with _optional(trial, "graph"), torch.no_grad(), torch.cuda.graph(captured, stream=side):
        outputs = trial.backend.forward(call)
    trial.tainted = False
    with trial.blamed():
        captured.replay()
        fill()
        captured.replay()
    return trial.agrees(gather(outputs, call, trial.problem), usual, "replayed in a CUDA graph with new inputs")


def compiled(trial: Trial) -> Outcome:
    gradients = trial.has_gradients and not trial.case.fp8
    usual = trial.training_outputs if gradients else trial.inference_outputs
    call = trial.store(gradients=gradients)

    def attend(**inputs: Tensor) -> Tensor:
        return trial.backend.forward(call.replace(**inputs)).out

    inputs = {"q": call.q, "k": call.k} | ({} if call.shared_kv else {"v": call.v})

    # On a CPU, inductor needs a C++ compiler and adds nothing to what tracing shows about a kernel.
    compiler = "inductor" if trial.backend.device.type == "cuda" else "aot_eager"
    torch.compiler.reset()
    with _optional(trial, "compile"), torch.set_grad_enabled(gradients):
        outputs = Outputs(torch.compile(attend, fullgraph=True, backend=compiler)(**inputs))
        if gradients:
            outputs = trial.backend.backward(call, outputs)
    return trial.agrees(gather(outputs, call, trial.problem), usual, "under torch.compile")


def checkpoint(trial: Trial) -> Outcome:
    usual, expected = trial.training_outputs, trial.expected
    if trial.case.dropout:
        if not dropout.reseeding_repeats(trial, gradients=True):
            return Outcome("fail", "restoring torch's generator does not repeat the mask, which recomputation needs")
        usual, expected = dropout.run_under_mask(trial, gradients=True)
    if not trial.judge(usual, expected=expected).ok:
        raise CannotJudge("an ordinary call is already wrong on this case")

    def recomputed(reentrant: bool) -> Outcome:
        got = _checkpointed(trial, reentrant)
        context = f"under {'reentrant' if reentrant else 'non-reentrant'} checkpointing"
        return Outcome.of(trial.judge(got, expected=expected), got, expected, context)

    return first_failure(map(recomputed, (False, True)))


def _checkpointed(trial: Trial, reentrant: bool) -> Outputs:
    from torch.utils.checkpoint import checkpoint as recompute

    call = trial.store(gradients=True)
    inputs = call.differentiable()

    def attend(*tensors: Tensor) -> Tensor:
        out = trial.backend.forward(call.replace(**{n[1:]: x for n, x in zip(inputs, tensors, strict=True)})).out
        if torch.is_grad_enabled() and not out.requires_grad:
            raise Unsupported("its backward does not go through autograd")
        return out

    seed_generators(dropout.case_seed(trial))
    with trial.blamed(), torch.enable_grad():
        out = recompute(attend, *inputs.values(), use_reentrant=reentrant)
        out.backward(call.do)
    grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in inputs.items()}
    return gather(Outputs(out, **grads), call, trial.problem)
