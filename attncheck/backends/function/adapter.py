"""The `Backend` that calls a bare function."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
import math
import traceback
import zlib
from typing import Any

import torch
from torch import Tensor

from attncheck.attention import layouts
from attncheck.backends import interpreted
from attncheck.backends.base import Backend
from attncheck.backends.function import addressing, advice, notes, probing, script, support, without_gpu
from attncheck.backends.function.binding import Binding, bind
from attncheck.backends.function.conventions import CRASHED, Conventions
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.launching import Launcher
from attncheck.backends.function.prober import Announce, Prober, distance
from attncheck.backends.function.program import Program
from attncheck.backends.function.source import Writer, define
from attncheck.backends.function.target import resolve
from attncheck.backends.refusal import (
    Origin,
    comes_from_torch_cuda,
    describe,
    is_beyond_the_interpreter,
    is_from_triton,
    origin_of,
    says_unsupported,
)
from attncheck.backends.spec import AUTOTUNE_MODES, BackendSpec
from attncheck.cases import Case, Selector
from attncheck.cases.fair import FAIR_CLASSES
from attncheck.errors import Unsupported, UsageError, suggest
from attncheck.inputs import Call, Outputs, build_problem, store

_CONFIGS_DISAGREE = 0.05  # relative; two right configs differ by rounding, which in bf16 is about 0.005
# Classes of calls that plain code may not foresee, and the axes that put a call in each.
_UNFORESEEN = {
    "group>1": ["heads", "kv_heads"],
    "v_dim!=dim": ["dim", "v_dim"],
    "q_len!=kv_len": ["q_len", "causal"],
    "layout!=contiguous": ["layout"],
    "": ["dtype"],
}
# The axes that a kernel is compiled for, and of which it may take only some values.
_COMPILED_SIZES = ("head size", "page size")  # families of fair classes
_COMPILED_FOR = (["dim", "v_dim"], ["dtype", "descale"], ["page_size"], ["heads", "kv_heads"])


def from_callable(target: Any, spec: BackendSpec, announce: Announce = lambda call, topic: None) -> Backend:
    """Binds the parameters. The function is not called until `setup`."""
    return Function(target, spec, announce)


class Function(Backend):
    def __init__(self, named: Any, spec: BackendSpec, announce: Announce) -> None:
        if spec.autotune not in AUTOTUNE_MODES:
            raise UsageError(f"unknown autotune mode {spec.autotune!r}; {suggest(spec.autotune, AUTOTUNE_MODES)}")
        self._named, self._spec, self._announce = named, spec, announce
        target = resolve(named, spec.name)
        declaration = target.declaration or Declaration()
        self._declaration = declaration = dataclasses.replace(
            declaration, precision=spec.precision or declaration.precision
        )
        args = {**declaration.args, **spec.args}
        self._backward = None
        if declaration.backward:
            label = f"the backward of {spec.name}"
            self._backward = bind(resolve(declaration.backward, label), label, declaration.names, args, backward=True)
        self._binding = bind(target, spec.name, declaration.names, args, shared_with=self._backward)
        if spec.conventions:
            self._binding = self._recorded_binding(Conventions.read(spec.conventions), args)
        if any(slot.name in self._binding.unknown and slot.role is None for slot in self._binding.slots):
            raise UsageError(advice.needs_values(spec.name, self._binding))
        if self._backward and self._backward.unknown:
            raise UsageError(advice.needs_values(f"the backward of {spec.name}", self._backward))
        self._declared = probing.declared_conventions(self._binding, declaration)
        self._assumed = Selector(declaration.assume)
        self._launcher = Launcher(spec.autotune)
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._refuses: dict[tuple[Case, bool], bool] = {}
        self._remarks: list[str] = []

    def _recorded_binding(self, recorded: Conventions, args: dict[str, Any]) -> Binding:
        """Returns the binding with the recorded roles for near names. An optional one that has none is left alone."""
        binding, names = self._binding, recorded.names
        known = {slot.name: slot.role for slot in binding.slots}
        changed = {name: role for name, role in names.items() if known.get(name, role) != role and name not in args}
        changed |= {slot.name: None for slot in binding.optional_guesses if slot.name not in names}
        names = changed | dict(self._declaration.names)
        return bind(binding.target, self._spec.name, names, args, shared_with=self._backward)

    def setup(self) -> None:
        binding, recorded = self._binding, self._spec.conventions
        if binding.target.module is not None:
            binding.target.module.to(self.device)
        if recorded.get("interpreted") == "yes" or "import triton" in binding.target.source:
            with contextlib.suppress(ImportError):  # so that the first launch finds it ready
                importlib.import_module("triton")
        if recorded:
            start = probing.guess(binding) if recorded.get("probe") == CRASHED else Conventions({})
            found = start | Conventions.read(recorded).known | self._declared.known
        else:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                prober = Prober(binding, self.device, self._launcher, self._spec.fatal_probes, self._announce)
                found, self._remarks = probing.probe(prober, self._declaration, self._spec.name)
            self._binding = prober.binding
            found |= {"interpreted": "yes"} if self._launcher.interpreted else {}
        self._hold(found)

    def _hold(self, found: Conventions) -> None:
        binding, declaration, self._found = self._binding, self._declaration, found
        storages = addressing.storages(binding)
        fp8 = ("e4m3", "e5m2") if support.has_descales(binding, found) else ()
        self.dtypes = declaration.dtypes or (*Backend.dtypes, *fp8)
        self.features = support.features(binding, found)
        self.limits = support.limits(binding, found, declaration)
        without = [storage for storage in storages if found.layout("lse", storage) == "none"]
        if without != storages:
            self.lse_limits = {f"storage={storage}": "returns no LSE for this storage" for storage in without}
        self.backward_limits = {"": "has no backward"} if found["backward"] == "none" else {}
        if found["backward"] == "separate":
            self.backward_limits = {"sinks=true": "its backward gives only dq, dk and dv"}
        self.layout = layouts.memory_order(found.layout("q", storages[0]))
        self.precision = declaration.precision or found.known.get("precision", "").removesuffix("eager")
        self.dead_output, self.dead_lse = found["dead_output"], found.dead_lse
        self.sink_in_lse = found["sink_in_lse"] == "yes"
        self.deterministic_backward = "flag" if "deterministic" in binding else "never"
        if found["interpreted"] == "yes" and interpreted.enabled():
            interpreted.mark_interpreted(self)

    def unsupported(self, case: Case, *, lse: bool = False, gradients: bool = False) -> str:
        if not self._assumed.matches(case):
            return f"outside the declared limits: {self._assumed}"
        reason = super().unsupported(case, lse=lse, gradients=gradients)
        if not reason and gradients and case.fp8 and self._backward is None:
            return "autograd rounds the gradients of fp8 inputs to fp8"
        return reason or support.misfit(self._binding, self._found, case)

    def forward(self, call: Call) -> Outputs:
        # A separate backward needs the LSE, and gives the gradients itself.
        separate = self._backward is not None and call.do is not None
        program = self._program(call.replace(return_lse=True) if separate else call, backward=False)
        if torch.compiler.is_compiling():
            return Outputs(*program.run(call)[:2])
        self._launcher.chosen = {}
        with torch.set_grad_enabled(torch.is_grad_enabled() and not separate):
            out, lse, state = self._launch(lambda: program.run(call), call)
            if self._launcher.mode == "every" and call.do is None and not call.dropout:
                out, lse, state = self._odd_one_out(program, call, (out, lse, state))
        return Outputs(out, lse if call.return_lse else None, state=state)

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        if self._backward is None:
            return self._launch(lambda: _through_autograd(call, outputs), call, repeatable=False)
        if outputs.state is None:
            raise Unsupported("its backward does not go through autograd")
        program = self._program(call, backward=True)
        with torch.no_grad():
            dq, dk, dv = self._launch(lambda: program.run(call, outputs.state), call, repeatable=False)
        return outputs.replace(dq=dq, dk=dk, dv=dv)

    def _program(self, call: Call, *, backward: bool) -> Program:
        key = (backward, call.case.storage, support.options_of(call), call.case.splits)
        if key not in self._programs:
            writer = Writer(self._binding, self._found, *key[1:])
            if backward and self._backward:
                self._programs[key] = Program(writer.backward(self._backward), "backward", self._backward, "state")
            else:
                self._programs[key] = Program(writer.forward(), "function", self._binding)
        return self._programs[key]

    def _turn(self, call: Call) -> int:
        """Returns the config that `every` starts from. It is the same wherever the pages lie."""
        if self._launcher.mode != "every":
            return 0
        return zlib.crc32(call.case.replace(seed=0, pages="shuffled").id.encode())

    def _launch(self, action: Any, call: Call, *, repeatable: bool = True) -> Any:
        try:
            as_cuda = self._found["as_cuda"] == "yes"
            return self._launcher.run(
                action, self._turn(call), repeatable=repeatable and not call.dropout, as_cuda=as_cuda
            )
        finally:
            if self._launcher.interpreted and not self.interpreted:
                interpreted.mark_interpreted(self)

    def _odd_one_out(self, program: Program, call: Call, usual: tuple[Tensor, Tensor | None, Any]) -> Any:
        """Runs every other config too. If one disagrees with the case's own, half of the cases judge each."""
        launcher, turn = self._launcher, self._turn(call)
        count = launcher.configs
        capturing = call.q.is_cuda and torch.cuda.is_current_stream_capturing()
        if count < 2 or capturing or turn // count % 2:
            return usual
        judged, chosen, furthest = usual, launcher.chosen, _CONFIGS_DISAGREE
        for step in range(1, count):
            launcher.chosen = {}
            other = launcher.run(lambda: program.run(call), turn + step, as_cuda=self._found["as_cuda"] == "yes")
            finite = torch.equal(other[0].isfinite(), usual[0].isfinite())
            if (apart := distance(other[0], usual[0].double()) if finite else math.inf) > furthest:
                judged, chosen, furthest = other, launcher.chosen, apart
        launcher.chosen = chosen
        return judged

    def refusal(self, error: Exception, case: Case) -> str:
        origin = origin_of(error)
        if isinstance(error, Unsupported) or origin is Origin.DEVICE:
            return super().refusal(error, case)
        if origin is Origin.IN_PLACE:
            hand_written = self._found["backward"] == "custom" and self._found["probe"] != CRASHED
            return "" if hand_written else "has no backward here: it works in place"
        if is_beyond_the_interpreter(error):
            return f"Triton's interpreter cannot run it: {describe(error)}"
        if self.device.type != "cuda" and comes_from_torch_cuda(error):
            return f"needs a GPU: {describe(error)}"
        if origin is Origin.COMPILER:
            return describe(error) if is_from_triton(error) and self._compiles_none_like(case, error) else ""
        if origin is Origin.CHECK:
            declared = ["dtype"] * bool(self._declaration.dtypes) + ["dim"] * bool(self._declaration.dims)
            if declared and self._raises_on_probe(case, declared):
                return ""
            if _from_backward(error) and not says_unsupported(error) and self._backward_never_runs:
                return ""
            return describe(error)
        if case.empty or case.lengths == "empty":
            return describe(error)
        # Code that knows nothing of a whole class of calls cannot broadcast, reshape or index their tensors.
        if origin in (Origin.MISMATCH, Origin.NATIVE) or isinstance(error, IndexError | ValueError):
            classes = [axes for selector, axes in _UNFORESEEN.items() if Selector(selector).matches(case)]
            gradients = _from_backward(error)
            if gradients and self._backward_never_runs:
                return ""
            if any(
                self._raises_on_probe(case, axes, gradients=gradients) for axes in classes if not self._claims(axes)
            ):
                return describe(error)
        return ""

    def _compiles_none_like(self, case: Case, error: Exception) -> bool:
        """Returns whether its plainest call does not compile either, with this dtype or these sizes."""
        if self._found["probe"] in ("", CRASHED):
            return False
        probe = Case.parse(self._found["probe"])
        if case.empty or (type(error).__name__ == "OutOfResources" and max(case.dim, case.v_dim) > probe.dim):
            return True
        classes = [axes for axes in _COMPILED_FOR if any(getattr(case, a) != getattr(probe, a) for a in axes)]
        gradients = _from_backward(error)
        if gradients and self._backward_never_runs:
            return False
        together = [axis for axes in classes for axis in axes]
        if any(self._raises_on_probe(case, axes, gradients=gradients) for axes in (*classes, together) if axes):
            return True
        # Only some of its paths, such as the one for long rows, may need a usual size.
        odd = [fair for fair in FAIR_CLASSES if fair.family in _COMPILED_SIZES and fair.selector.matches(case)]
        usual = case.changed({axis: value for fair in odd for axis, value in fair.leave(case).items()})
        return bool(odd) and usual is not None and not self.unsupported(usual) and not self._raises(usual, gradients)

    def _claims(self, axes: list[str]) -> bool:
        return "heads" in axes and "enable_gqa" in self._binding

    @functools.cached_property
    def _backward_never_runs(self) -> bool:
        """Whether the backward raises on the plainest calls of every dtype, which makes it broken."""
        if self._found["probe"] in ("", CRASHED):
            return False
        probe = Case.parse(self._found["probe"])
        for dtype, dim, causal in itertools.product(Backend.dtypes, (probe.dim, 128), ("none", "top_left")):
            case = probe.replace(dtype=dtype, dim=dim, v_dim=dim, causal=causal)
            if not self.unsupported(case, gradients=True) and not self._raises(case, gradients=True):
                return False
        return True

    def _raises_on_probe(self, case: Case, axes: list[str], *, gradients: bool = False) -> bool:
        """Returns whether it also raises on its probe, changed to the case in these axes alone."""
        if self._found["probe"] in ("", CRASHED):
            return False
        probe = Case.parse(self._found["probe"])
        changes: dict[str, Any] = {"v_dim": 0} | {axis: getattr(case, axis) for axis in axes}
        if "q_len" in axes:  # whole tiles, so that only their inequality can be the cause
            longer = "q_len" if case.q_len > case.kv_len else "kv_len"
            changes |= {"q_len": probe.kv_len, "kv_len": probe.kv_len, longer: 2 * probe.kv_len}
        try:
            plain = probe.replace(**changes)
        except UsageError:
            return False
        if (plain, gradients) not in self._refuses:
            declined = Backend.unsupported(self, plain) or support.misfit(self._binding, self._found, plain)
            self._refuses[plain, gradients] = not declined and self._raises(plain, gradients)
        return self._refuses[plain, gradients]

    def _raises(self, case: Case, gradients: bool) -> bool:
        call = store(build_problem(case, self.device), case, self.layout, gradients=gradients)
        try:
            with torch.set_grad_enabled(gradients):
                outputs = self.forward(call)
                if gradients:
                    self.backward(call, outputs)
        except Exception:
            return True
        return False

    def dispatched(self) -> str:
        return "; ".join(f"{kernel}({config})" for kernel, (_, config) in self._launcher.chosen.items())

    def conventions(self) -> dict[str, str]:
        return self._found.brief()

    def notes(self) -> list[str]:
        found = [*notes.describe(self._binding, self._found, self._declared), *self._remarks]
        if self._launcher.autotunes:
            untimed = self._launcher.mode == "native" and interpreted.enabled()
            mode = "first, as the interpreter cannot time configs" if untimed else self._launcher.mode
            found.append(f"Autotuning: {mode}. --autotune chooses from {', '.join(AUTOTUNE_MODES)}.")
        return found

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        separate = self._backward if gradients else None
        where = script.reference_to(self._named) if self._spec.pickled else self._spec.text
        references = {"function": where and where + self._binding.target.suffix}
        options = support.options_of_case(case, lse=lse or separate is not None, gradients=gradients)
        writer = Writer(self._binding, self._found, case.storage, options, case.splits, checked=False)
        text, taken = define("attend", writer.forward())
        call = f"out, lse, state = attend({', '.join(taken)})"
        if separate:
            references["backward"] = script.reference_to(self._declaration.backward)
            more, taken = define("attend_backward", writer.backward(separate), "state")
            text += f"\n{more}"
            call = f"with torch.no_grad():\n    {call}\n    dq, dk, dv = attend_backward({', '.join(taken)}, state)"
        elif gradients:  # `backward`, since reentrant checkpointing inside the function forbids `autograd.grad`
            leaves = ["q", "k", *([] if case.shared_kv else ["v"])]
            leaves += [*(["bias"] if case.bias_grad else []), *(["sinks"] if case.sinks else [])]
            call += "\nout.backward(do)" + "".join(
                f"\nd{x} = torch.zeros_like({x}) if {x}.grad is None else {x}.grad" for x in leaves
            )
        if not all(":" in reference for reference in references.values()) or "constants[" in text:
            return None
        parts = [script.IMPORTS, *[script.NO_DECORATOR] * (self._binding.target.declaration is not None)]
        if self._launcher.autotunes:
            parts.append(script.pin_autotuners({name: index for name, (index, _) in self._launcher.chosen.items()}))
        loading = script.loader(references)
        if interpreted.enabled() and without_gpu.ASKED:
            as_cuda = self._found["as_cuda"] == "yes"
            loading = script.without_gpu(inspect.getsource(without_gpu), loading, as_cuda=as_cuda)
        return "\n".join([*parts, loading, text, call])


def _through_autograd(call: Call, outputs: Outputs) -> Outputs:
    """Adds the gradients. It calls `backward`, since reentrant checkpointing forbids `autograd.grad`."""
    if not outputs.out.requires_grad:
        raise Unsupported("has no backward: the output does not require grad")
    inputs = call.differentiable()
    for x in inputs.values():
        x.grad = None
    outputs.out.backward(call.do)
    return outputs.replace(**{name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in inputs.items()})


def _from_backward(error: Exception) -> bool:
    return any(frame.f_code is Function.backward.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
