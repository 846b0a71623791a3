"""A standalone script that reproduces a failure: inputs, a naive reference, the kernel's call and a verdict."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncheck.attention.formats import CACHES
from attncheck.attention.formats.floats import spread
from attncheck.cases.checks import CHECKS
from attncheck.checks import Outcome, Trial
from attncheck.checks.probes import block_starts, probe_problem
from attncheck.checks.trial import BackendError
from attncheck.diagnose.script import inputs
from attncheck.diagnose.script.limits import ErrorLimit, cache_limits, limits, verdict_source
from attncheck.diagnose.script.reference import reference_source
from attncheck.errors import CannotJudge, Unsupported
from attncheck.expected import Expected
from attncheck.inputs import Call, Problem, gather
from attncheck.inputs.append import with_new_rows, with_rope
from attncheck.inputs.storage import Malformed, logical_rows
from attncheck.text import one_line

_MAX_SCORES = 2**27  # the naive reference holds a sequence's scores whole, in float64
_MAX_CHARACTERS = 2**20  # of embedded inputs
_MAX_PROBES = 8
_MARGIN = 1.5  # random inputs differ in their last bits between machines, so the fault must show with room to spare

_INTERPRET = """\
import importlib
import os
import warnings

os.environ["TRITON_INTERPRET"] = "1"  # on the CPU
try:  # the corrections under which the fault was found; without them, Triton 3.6 needs numpy<2.4
    importlib.import_module("attncheck.kernels.interpreter").repair()
except ImportError:
    warnings.warn("Without attncheck's corrections, Triton's interpreter is wrong in bfloat16 and fp8, among others.")

"""


def write_script(trial: Trial, check: str, outcome: Outcome | None, *, spec: str = "") -> str | None:
    """Returns source that exits non-zero while the fault is there. `outcome` is None for a crash or a hang.

    It needs only torch and the kernel if one ordinary call shows the fault and the backend can write that call.
    Otherwise it loads `spec`, the text given to --backend, through attncheck; without a spec the answer is None.
    """
    with torch.random.fork_rng():
        body = _standalone(trial, check, outcome, spec) or _through_attncheck(trial, check, spec)
    if body is None:
        return None
    found = "crashes or hangs" if outcome is None else outcome.reason
    header = [
        "# Written by attncheck. Exits with 0 once the fault is mended.",
        *([f"# backend: {one_line(spec)}"] if spec else []),
        f"# case:    {one_line(trial.case.id)}",
        f"# {check + ':':<8} {one_line(found, 300)}",
    ]
    switch = _INTERPRET if trial.backend.interpreted else ""
    # Python looks for a source encoding in the first two lines, so no text of a user's stands there.
    return "\n".join([header[0], "#", *header[1:]]) + f"\n\n{switch}import torch\n\n{body}\n"


@dataclass
class _Draft:
    trial: Trial
    call: Call  # as the harness made it
    problem: Problem
    kernel: str  # the source that calls the kernel

    @property
    def names(self) -> list[str]:
        return ["out", *(["lse"] if self.call.return_lse else []), *self.call.differentiable()]

    def inputs(self, recipe: inputs.Recipe) -> str:
        read = {node.id for node in ast.walk(ast.parse(self.kernel)) if isinstance(node, ast.Name)}
        keep = ("k", "v") if self.trial.case.cache != "none" else ()
        keep_do = ("do",) if self.problem.ignore_rows is not None else ()
        return inputs.inputs_source(self.call, recipe, read, (*keep, *keep_do))

    def rebuilt(self, source: str) -> tuple[Call, Problem]:
        """Runs the generated source of the inputs, and returns the call that it sets up and its problem."""
        made: dict[str, Any] = {"torch": torch}
        exec(source, made)
        call = self.call.replace(**{name: made[name] for name in self.call.tensors()})
        return call, _problem_of(call, self.problem)

    def assembled(self, source: str, found: list[ErrorLimit]) -> str:
        if not found:
            wait = "\ntorch.cuda.synchronize()" if self.call.q.is_cuda else ""
            return f'{source}\n\n# The kernel\n{self.kernel}{wait}\nprint("the call returned")'
        reference = reference_source(self.call, dead_rows_count=self.problem.ignore_rows is None)
        dtype = "" if self.problem.fp8 else f"assert out.dtype == {self.problem.out_dtype}, out.dtype\n"
        verdict = verdict_source(found, len(self.call.lengths))
        return (
            f"{source}\n\n\n# The reference, in float64\n{reference}\n\n"
            f"# The kernel\n{self.kernel}\n{dtype}\n\n# The verdict\n{verdict}"
        )


def _standalone(trial: Trial, check: str, outcome: Outcome | None, spec: str) -> str | None:
    raised = outcome is None or outcome.status == "error"
    if not (CHECKS[check].is_direct if raised else CHECKS[check].is_default or check in ("mask", "append")):
        return None
    if trial.is_packed or (check == "lse" and trial.case.sinks and not trial.backend.sink_in_lse):
        return None
    for problem in _problems(trial, check):
        gradients = check == "backward" or (
            check == "dropout" and problem.do is not None and not trial.declined(trial.case, gradients=True)
        )
        call = trial.store(problem, gradients=gradients, return_lse=check == "lse")
        if not reference_source(call, dead_rows_count=True) or (kernel := _kernel_source(trial, call, spec)) is None:
            return None
        draft = _Draft(trial, call, problem, kernel)
        if body := _of_a_breakdown(draft, outcome) if raised else _of_wrong_values(draft, check):
            return body
    return None


def _problems(trial: Trial, check: str) -> Iterator[Problem]:
    yield trial.problem
    if check == "mask":  # a key that is lost among many shows under one-hot values
        starts = list(block_starts(trial.problem))
        for first in dict.fromkeys([*starts[-_MAX_PROBES // 2 :], *starts[: _MAX_PROBES // 2]]):
            probe = probe_problem(trial.problem, first)
            if cache := CACHES.get(trial.case.cache):  # not every format holds a probe's values exactly
                probe = (
                    probe.with_keys(cache.snap(probe.k, "k"))
                    if probe.shared_kv
                    else probe.with_values(cache.snap(probe.v, "v"))
                )
            yield probe


def _sources(draft: _Draft, recipes: tuple[inputs.Recipe, ...]) -> Iterator[tuple[inputs.Recipe, str]]:
    seen = set()
    for recipe in recipes:
        size = sum(x.numel() * x.element_size() for x in draft.call.tensors().values())
        if recipe is inputs.exact and size > 8 * _MAX_CHARACTERS:
            return
        if (source := draft.inputs(recipe)) not in seen and len(source) <= _MAX_CHARACTERS:
            seen.add(source)
            yield recipe, source


def _of_wrong_values(draft: _Draft, check: str) -> str | None:
    """Returns a script with the plainest inputs on which the kernel, called again, is beyond a limit."""
    trial = draft.trial
    if trial.case.scores > _MAX_SCORES or trial.case.empty or trial.tainted:
        return None
    own = {"lse": ["lse"], "backward": draft.names[1:], "append": ["k", "v"]}.get(check, ["out"])
    for recipe, source in _sources(draft, (inputs.plain, inputs.imitation, inputs.exact)):
        call, problem = draft.rebuilt(source)
        expected = Expected(problem if call.do is not None else problem.replace(do=None))
        with suppress(BackendError, Unsupported, CannotJudge, Malformed):
            found = limits(draft.names, expected, trial.precision, gather(trial.execute(call), call, problem))
            if check == "append":
                found = cache_limits(call, problem)
            is_exact = recipe is inputs.exact
            if any(limit.excess > (1 if is_exact else _MARGIN) for limit in found if is_exact or limit.name in own):
                return draft.assembled(source, found)
    return None


def _of_a_breakdown(draft: _Draft, outcome: Outcome | None) -> str | None:
    """Returns a script with the plainest inputs that raise the exception again. A crash is not tried again."""
    trial, case = draft.trial, draft.trial.case
    recipes: tuple[inputs.Recipe, ...] = (inputs.plain, inputs.imitation, inputs.exact)
    if outcome is None or trial.tainted or draft.call.q.is_cuda:  # after an exception, a GPU may be unfit for more
        recipes, outcome = (inputs.plain,) if case.values == "normal" else (inputs.exact, inputs.imitation), None
    for _, source in _sources(draft, recipes):
        call, problem = draft.rebuilt(source)
        if outcome is None or _raises(trial, call, outcome):
            judged = not (case.dropout or case.empty or case.scores > _MAX_SCORES)
            expected = Expected(problem if call.do is not None else problem.replace(do=None))
            return draft.assembled(source, limits(draft.names, expected, trial.precision) if judged else [])
    return None


def _raises(trial: Trial, call: Call, outcome: Outcome) -> bool:
    with suppress(Unsupported, CannotJudge, Malformed):
        try:
            trial.execute(call)
        except BackendError as wrapped:
            return outcome.code == type(wrapped.error).__name__
    return False


def _problem_of(call: Call, model: Problem) -> Problem:
    """Returns the problem that has the model's options and the call's values."""

    def logical(name: str, descale: Tensor | None) -> Tensor:
        dtype = getattr(model, name.removesuffix("_new")).dtype
        x = logical_rows(name, getattr(call, name).detach().to(dtype, copy=True), call)
        return x if descale is None else x * spread(descale, x)

    values = {"q": logical("q", call.q_descale)}
    if call.case.cache == "none":
        values |= {"k": logical("k", call.k_descale), "v": logical("v", call.v_descale)}
    if call.do is not None:
        values["do"] = logical("do", None)
    if call.bias is not None:
        values["bias"] = call.bias.detach().clone()
    problem = model.replace(**values, independent_rows=False)
    if call.k_new is not None:
        problem = with_new_rows(problem, logical("k_new", None), logical("v_new", None))
    if call.rotary_cos is not None and call.rotary_sin is not None:
        problem = with_rope(problem, call.rotary_cos, call.rotary_sin, interleaved=call.rotary_interleaved)
    return problem


def _kernel_source(trial: Trial, call: Call, spec: str) -> str | None:
    source = trial.backend.script(trial.case, lse=call.return_lse, gradients=call.do is not None)
    if source is None:
        return _call_through_attncheck(trial, call, spec) if spec else None
    assigned = {n.id for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names = list(call.differentiable())
    if not names or "dq" in assigned:
        return source.strip()
    leaves = ", ".join(name[1:] for name in names)
    gradients = f"{', '.join(names)} = torch.autograd.grad(out, leaves, do, materialize_grads=True)"
    return f"leaves = {leaves}\n{source.strip()}\n{gradients}"


_LOAD = """\
from attncheck.backends.registry import BackendSpec, load_backend
from attncheck.cases import Case
{imports}

backend = load_backend(BackendSpec.parse({spec!r}), torch.device({device!r}))
case = Case.parse({case!r})
"""


def _loading(trial: Trial, spec: str, imports: str) -> str:
    return _LOAD.format(imports=imports, spec=spec, device=trial.backend.device.type, case=trial.case.id)


def _call_through_attncheck(trial: Trial, call: Call, spec: str) -> str:
    defaults = vars(Call(call.case, call.q, call.k, call.v, []))
    given = [name for name in call.tensors() if name not in "qkv"]
    given += [
        name
        for name in (*inputs.PLAIN_VALUES, "predicate", "score_mod")
        if name in defaults and vars(call)[name] != defaults[name]
    ]
    results = ["out", *(["lse"] if call.return_lse else []), *call.differentiable()]
    return (
        "# This backend cannot write this call by itself, so the script needs attncheck to make it.\n"
        + _loading(trial, spec, "from attncheck.inputs import Call")
        + f"call = Call(case, q, k, v, lengths).replace({', '.join(f'{n}={n}' for n in given if n != 'lengths')})\n"
        + "results = backend.forward(call)\n"
        + ("" if call.do is None else "results = backend.backward(call, results)\n")
        + f"{', '.join(results)} = {', '.join(f'results.{name}' for name in results)}"
    )


def _through_attncheck(trial: Trial, check: str, spec: str) -> str | None:
    if not spec:
        return None
    rule = ",".join([trial.rule.name, *(f"{key}={value!r}" for key, value in trial.rule.overrides)])
    imports = "from attncheck.checks import Trial, run_check\nfrom attncheck.tolerance import Rule"
    return (
        "# One call against a naive reference does not show this fault, so the script needs attncheck.\n"
        + _loading(trial, spec, imports)
        + f"outcome = run_check(Trial(backend, case, Rule.parse({rule!r})), {check!r})\n"
        + "print(outcome.status, outcome.reason, outcome.traceback)\n"
        + 'raise SystemExit(outcome.status in ("fail", "error"))'
    )
