"""Makes the calls of probing, and measures how far an answer is from the truth."""

import dataclasses
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attncheck import ref
from attncheck.attention import layouts
from attncheck.attention.options import CAPS
from attncheck.backends.function import support
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import Conventions
from attncheck.backends.function.launching import Launcher
from attncheck.backends.function.program import Program
from attncheck.backends.function.source import Writer
from attncheck.backends.global_state import without_the_backends_changes
from attncheck.backends.spec import Fatal
from attncheck.cases import Case
from attncheck.inputs import Call, Problem, build_problem, store

# Relative error below which an answer follows a convention. fp8 arithmetic gives about 0.05, and another convention 0.3
# or more.
FITS = 0.15
# With queries this small every visible key weighs about the same, so that an answer shows which keys a query sees
# whatever scale the kernel applies. They are not zero, since kernels that quantise divide by the largest.
_QUIET = 2.0**-8
_SLACK = 2**24  # bytes: a tile of 128 rows at the widest stride of a probe, in float32
_INDEX_SLACK = 2**16  # bytes of zeros, so that reading past a table gives the first page
_PADDED_ALLOCATIONS = 24  # inputs and outputs come first; later ones are a plain PyTorch function's temporaries
_FACTORIES = {"empty", "zeros", "full", "ones", "empty_like", "zeros_like", "full_like", "new_empty", "new_zeros"}
_FACTORIES |= {"new_full", "empty_strided", "cat", "stack", "contiguous"}

# Is told before each call: a number that identifies the call in any process, and what is being found out.
Announce = Callable[[int, str], None]


class Failed(Exception):
    """The function raised `error`, or returned something that the conventions do not describe."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


def _pad(x: Tensor) -> None:
    storage = x.untyped_storage()
    if storage.resizable():
        size = storage.nbytes()
        storage.resize_(size + (_SLACK if x.is_floating_point() else _INDEX_SLACK))
        if not x.is_floating_point():
            x.new_empty(0, dtype=torch.uint8).set_(storage)[size:].zero_()


class _Roomy(TorchFunctionMode):
    """Leaves room after what a kernel allocates. One that is given the wrong layout takes 3 heads for a sequence, and
    if it assumes whole tiles it runs past the end."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_compiling():
            return result
        is_new = getattr(func, "__name__", "") in _FACTORIES and type(result) is Tensor and result is not (*args, 0)[0]
        if is_new and self.count < _PADDED_ALLOCATIONS and not result.is_inference():
            self.count += 1
            with suppress(RuntimeError):  # under vmap a tensor has no storage
                _pad(result)
        return result


@dataclasses.dataclass
class Prober:
    binding: Binding
    device: torch.device
    launcher: Launcher
    fatal: Mapping[int, Fatal] = dataclasses.field(default_factory=dict)
    announce: Announce = lambda call, topic: None
    topic: str = ""  # what the present calls are to find out
    _problems: dict[Case, Problem] = dataclasses.field(default_factory=dict)

    def problem(self, case: Case, *, quiet: bool = True) -> Problem:
        if case not in self._problems:
            self._problems[case] = build_problem(case, self.device)
        problem = self._problems[case]
        if not quiet or case.fp8:  # fp8 values are tied to their descales
            return problem
        # A cap of 0 that is applied, and not taken for "off", shows only as 0 / 0.
        return problem.replace(q=problem.q * (0.0 if any(map(self.binding.requires, CAPS)) else _QUIET))

    def call(self, conventions: Conventions, case: Case, problem: Problem, **options: bool) -> Call:
        """Returns fresh tensors every time, as the function may overwrite them."""
        call = store(problem, case, layouts.memory_order(conventions.layout("q", case.storage)), **options)
        for x in (*call.buffers, *(x for x in call.tensors().values() if x.dtype == torch.int32)):
            _pad(x)
        return call

    @contextmanager
    def guarded(self, identity: str) -> Iterator[None]:
        """Runs the function's code. `identity` tells this call from all others, and is the same in every process."""
        number = zlib.crc32(identity.encode()) or 1
        if number in self.fatal:
            raise Failed(self.fatal[number])
        self.announce(number, self.topic)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except (Exception, SystemExit) as error:
            raise Failed(error) from None
        finally:
            if self.device.type == "cuda":  # an error here is a lost device, and ends the probing in this process
                torch.cuda.synchronize()

    def run(
        self, conventions: Conventions, case: Case, problem: Problem, *, raw: bool = False, **options: bool
    ) -> tuple[Call, Any]:
        """Returns the call, and what `Writer.forward` returns for it. Raises `Failed`."""
        calls = [self.call(conventions, case, problem, **options)]
        writer = Writer(self.binding, conventions, case.storage, support.options_of(calls[0]))
        lines = writer.forward(raw=raw)
        program = Program(lines, "function", self.binding)

        def once() -> tuple[Call, Any]:
            call = calls.pop() if calls else self.call(conventions, case, problem, **options)
            with torch.set_grad_enabled(call.do is not None), _Roomy():
                return call, program.run(call)

        with self.guarded(f"{case.id} {options} {lines}"):
            return self.launcher.run(once, as_cuda=conventions["as_cuda"] == "yes")

    def output(self, conventions: Conventions, case: Case, problem: Problem) -> Tensor:
        """Returns (B, Sq, H, Dv). Every sequence of a probe has its full length."""
        return self.run(conventions, case, problem)[1][0].reshape(*problem.q.shape[:3], -1)

    def distance(self, conventions: Conventions, case: Case, problem: Problem | None = None) -> float:
        """Returns the distance of the function's answer from the truth, or infinity if it raised."""
        problem = problem or self.problem(case)
        try:
            return distance(self.output(conventions, case, problem), truth(problem))
        except Failed:
            return math.inf


def truth(problem: Problem, **changes: Any) -> Tensor:
    with without_the_backends_changes():
        return ref.truth(problem.replace(do=None, **changes)).out


def distance(got: Tensor, true: Tensor) -> float:
    """Returns the relative error. What is not finite counts as zero, so that a few NaN do not hide the convention."""
    return float((got.detach().to(true).nan_to_num(0, 0, 0) - true).norm() / true.norm())


def closest(distances: Mapping[str, float]) -> str:
    """Returns the closest. The first is the most likely, and gives way only to one that is clearly closer."""
    best, least = "", math.inf
    for name, found in distances.items():
        if found < 0.8 * least:
            best, least = name, found
    return best


def tensors_in(result: Any) -> dict[str, Tensor]:
    """Returns the float tensors that a function returned, each under the source that picks it out."""
    items: dict[str, Any] = {"": result}
    if isinstance(result, Mapping):
        items = {f"[{key!r}]": x for key, x in result.items() if isinstance(key, str) and key.isidentifier()}
    elif isinstance(result, tuple | list):
        items = {f"[{index}]": x for index, x in enumerate(result[:100])}
    elif not isinstance(result, Tensor) and hasattr(result, "__dict__"):
        items = {f".{name}": x for name, x in vars(result).items() if not name.startswith("_")}
    return {item: x for item, x in items.items() if isinstance(x, Tensor) and x.is_floating_point()}
