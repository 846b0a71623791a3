"""Which backends exist, and how a worker makes one from what the user typed."""

from __future__ import annotations

import functools
import importlib.metadata
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attncheck.backends.libraries import LIBRARIES, Entry
from attncheck.errors import Unsupported, UsageError, suggest
from attncheck.loading import load_object

if TYPE_CHECKING:
    import torch

    from attncheck.backends.base import Backend

ENTRY_POINT_GROUP = "attncheck.backends"
AUTOTUNE_MODES = ("first", "every", "native")

_OWN = {
    "sdpa-math": Entry("sdpa:Math"),
    "sdpa-flash": Entry("sdpa:Flash"),
    "sdpa-efficient": Entry("sdpa:Efficient"),
    "sdpa-cudnn": Entry("sdpa:Cudnn"),
    "torch-flash": Entry("torch_flash:FlashOp"),
    "torch-varlen": Entry("torch_flash:Varlen"),
    "flex": Entry("flex:Flex", by_default_on=("cuda",)),  # on a CPU, each variant is a C++ build
    "flex-eager": Entry("flex:EagerFlex", by_default_on=()),
    "triton": Entry("own_kernel:OwnKernel", install="pip install triton"),
}


@functools.cache
def entries() -> dict[str, Entry]:
    """Built-in backends, then those that other packages register."""
    built_in = {
        name: replace(entry, target=f"attncheck.backends.{entry.target}") for name, entry in (_OWN | LIBRARIES).items()
    }
    plugins = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    others = {point.name: Entry(point.value, worker=point.name) for point in plugins if point.name not in built_in}
    return built_in | others


@dataclass(frozen=True)
class BackendSpec:
    """All that a worker needs to make a backend. It holds no torch object and can be pickled."""

    name: str  # in results
    text: str  # as given to --backend
    pickled: bytes = b""  # a function or `Backend` that has no importable name
    args: Mapping[str, Any] = field(default_factory=dict)  # --arg, for bare functions
    autotune: str = "first"
    conventions: Mapping[str, str] = field(default_factory=dict)  # found earlier: a bare function is held to them

    @classmethod
    def parse(cls, text: str) -> BackendSpec:
        """`NAME`, `file.py:function`, `package.module:function`, or `FORWARD+BACKWARD` of two names."""
        text = text.strip()
        known = entries()
        if ":" in text:
            where, _, name = text.rpartition(":")
            if where.endswith(".py") and not Path(where).is_file():
                raise UsageError(f"backend {text}: there is no file {where}")
            return cls(f"{Path(where).name}:{name}" if where.endswith(".py") else text, text)
        if text.endswith(".py"):
            raise UsageError(f"backend {text}: name the function too, as in {text}:attention")
        names = [name if name in known else name.lower().replace("_", "-") for name in text.split("+", 1)]
        for name in names:
            if name not in known:
                raise UsageError(f"unknown backend {name!r}; {suggest(name, known)} (or give file.py:function)")
        return cls("+".join(names), "+".join(names))

    @property
    def built_in(self) -> bool:
        return not self.pickled and ":" not in self.text

    @property
    def entry(self) -> Entry:
        """A backend that is not ours has a worker to itself, since its modules and patches may clash with others'."""
        if not self.built_in:
            return Entry(self.text, worker=f"user {self.name}")
        first, *second = (entries()[name] for name in self.text.split("+"))
        return replace(first, worker=self.text) if second and second[0].worker != first.worker else first


def read_specs(
    asked: Iterable[str | BackendSpec], args: Mapping[str, Any], autotune: str = "first"
) -> list[BackendSpec]:
    """Returns each backend once, under a name of its own: two folders may each have a kernel.py."""
    parsed = [BackendSpec.parse(each) if isinstance(each, str) else each for each in asked]
    specs = list({(spec.text, spec.pickled): spec for spec in parsed}.values())
    times = Counter(spec.name for spec in specs)
    names = [spec.text if times[spec.name] > 1 else spec.name for spec in specs]
    # Two lambdas have even the same text.
    names = [f"{name} ({n + 1})" if (n := names[:i].count(name)) else name for i, name in enumerate(names)]
    return [replace(spec, name=name, args=args, autotune=autotune) for spec, name in zip(specs, names, strict=True)]


def load_backend(spec: BackendSpec, device: torch.device, imported: Callable[[], None] = lambda: None) -> Backend:
    """The backend, set up. Raises `Unsupported` if it is not available here, `UsageError` if the user's is broken.

    `imported` is called between importing a user's code and the first call of it.
    """
    from attncheck.backends.global_state import GlobalState

    state = GlobalState()
    with state.applied():
        backend = _load(spec, device, imported)
    vars(backend)["_global_state"] = state
    return backend


def _load(spec: BackendSpec, device: torch.device, imported: Callable[[], None]) -> Backend:
    from attncheck.backends.refusal import describe

    if not spec.built_in:
        backend = _instance(pickle.loads(spec.pickled) if spec.pickled else load_object(spec.text), spec)
        imported()
        try:
            return _prepared(backend, device)
        except (Unsupported, UsageError):
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"backend {spec.text} failed in setup: {describe(error)}") from error
    if "+" in spec.text:
        from attncheck.backends.paired import Paired

        return _prepared(Paired(*(_load(BackendSpec.parse(n), device, imported) for n in spec.text.split("+"))), device)
    try:
        return _prepared(_instance(load_object(spec.entry.target), spec), device)
    except Unsupported:
        raise
    except (Exception, SystemExit) as error:  # a missing or broken library must never break a run
        cause = error.__cause__ if isinstance(error, UsageError) and error.__cause__ else error
        raise Unsupported(describe(cause) + (f"; {spec.entry.install}" if spec.entry.install else "")) from error


def _instance(target: Any, spec: BackendSpec) -> Backend:
    from attncheck.backends.base import Backend

    if isinstance(target, type) and issubclass(target, Backend):
        return target()
    if isinstance(target, Backend):
        return target
    from attncheck.backends.function import from_callable

    return from_callable(target, spec)


def _prepared(backend: Backend, device: torch.device) -> Backend:
    from attncheck.backends.base import validate_declarations

    validate_declarations(backend)
    if device.type not in backend.devices:
        raise Unsupported(f"runs on {' or '.join(backend.devices)}, not on {device.type}")
    backend.device = device
    backend.setup()
    validate_declarations(backend)
    return backend
