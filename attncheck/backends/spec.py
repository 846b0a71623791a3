"""Names the backends that exist, and reads what the user typed for one. It does not import torch."""

from __future__ import annotations

import functools
import importlib.metadata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from attncheck.backends.external.libraries import LIBRARIES, BackendEntry
from attncheck.errors import UsageError, suggest

ENTRY_POINT_GROUP = "attncheck.backends"
AUTOTUNE_MODES = ("first", "every", "native")

_OWN = {
    "sdpa-math": BackendEntry("torch.sdpa:Math"),
    "sdpa-flash": BackendEntry("torch.sdpa:SdpaFlash"),
    "sdpa-efficient": BackendEntry("torch.sdpa:Efficient"),
    "sdpa-cudnn": BackendEntry("torch.sdpa:Cudnn"),
    "torch-flash": BackendEntry("torch.flash:FlashOp"),
    "torch-varlen": BackendEntry("torch.flash:Varlen"),
    "torch-varlen-paged": BackendEntry("torch.flash:PagedVarlen", by_default_on=(), untested="untested: never run"),
    "flex": BackendEntry("torch.flex:Flex", by_default_on=("cuda",)),  # on a CPU, each variant is a C++ build
    "flex-eager": BackendEntry("torch.flex:EagerFlex", by_default_on=()),
    "triton": BackendEntry("own_kernel:OwnKernel", install="pip install triton"),
}


@functools.cache
def entries() -> dict[str, BackendEntry]:
    """Built-in backends, then those that other packages register."""
    built_in = {
        name: replace(entry, target=f"attncheck.backends.{entry.target}") for name, entry in (_OWN | LIBRARIES).items()
    }
    plugins = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    others = {
        point.name: BackendEntry(point.value, worker=point.name) for point in plugins if point.name not in built_in
    }
    return built_in | others


class Fatal(Exception):
    """Stands for a call of probing that crashed or hung an earlier worker, and that is not made again."""

    def __init__(self, reason: str, hung: bool) -> None:
        super().__init__(reason, hung)
        self.reason, self.hung = reason, hung

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class BackendSpec:
    """All that a worker needs to make a backend. It holds no torch object and can be pickled."""

    name: str  # in results
    text: str  # as given to --backend
    pickled: bytes = b""  # a function or `Backend` that has no importable name
    args: Mapping[str, Any] = field(default_factory=dict)  # --arg, for bare functions
    autotune: str = "first"
    conventions: Mapping[str, str] = field(default_factory=dict)  # found earlier: a bare function is held to them
    precision: str = ""  # from --precision or a contract; it replaces the class that the backend declares
    fatal_probes: Mapping[int, Fatal] = field(default_factory=dict)  # by the number of the call
    limits: Mapping[str, str] = field(default_factory=dict)  # from a contract: selector to remark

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
    def entry(self) -> BackendEntry:
        """A backend that is not ours has a worker to itself, since its modules and patches may clash with others'."""
        if not self.built_in:
            return BackendEntry(self.text, worker=f"user {self.name}")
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
