"""The interface between attncheck and a kernel."""

from __future__ import annotations

import functools
import importlib.metadata
import math
import re
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from attncheck.backends.global_state import GlobalState
from attncheck.backends.refusal import Origin, describe, origin_of
from attncheck.cases import Case, Selector
from attncheck.cases.checks import CHECKS
from attncheck.cases.features import FEATURES, features_of
from attncheck.errors import Unsupported, UsageError, suggest
from attncheck.inputs import DTYPES, Call, Outputs

# A kernel may turn these down with any clean exception.
UNUSUAL_LAYOUTS = Selector(
    "layout=sbhd|broadcast|v_transposed|strided|unaligned|huge_batch|huge_seq|huge_head;"
    "do_layout=strided|broadcast; layout_of!=all; scores=0"
)
_selector = functools.cache(Selector)


class Backend:
    """An adapter: declarations of what a kernel supports, and `forward`.

    An adapter only translates. It never repairs, pads, makes contiguous or falls back to another kernel, since that
    hides the faults that attncheck looks for.
    """

    # What it supports. A case needs its dtype and all its features (`attncheck.cases.features`) to be listed.
    devices: Collection[str] = ("cpu", "cuda")
    dtypes: Collection[str] = ("fp32", "fp16", "bf16")
    features: Collection[str] = ("dense",)
    # Selector to reason, for the cases that are left out all the same. The selector "" is every case.
    limits: Mapping[str, str] = MappingProxyType({})
    lse_limits: Mapping[str, str] = MappingProxyType({"": "returns no LSE"})
    backward_limits: Mapping[str, str] = MappingProxyType({})
    check_limits: Mapping[str, str] = MappingProxyType({})  # name of a check to the reason why it cannot run
    refusals: Sequence[str] = ()  # patterns of the messages with which the library cleanly turns a call down
    promises: Collection[str] = ()  # of "graph" and "compile": an exception there is a fault, not `unsupported`

    # Its conventions.
    layout: str = "bshd"  # or "bhsd": the order in which its inputs are contiguous
    precision: str = ""  # as `Precision` writes it; undeclared kernels are held to `eager`
    dead_lse: Sequence[float] = (-math.inf,)  # what the LSE of a row without keys may be; empty: anything
    sink_in_lse: bool = True  # whether the LSE counts the sink
    dead_output: str = "zero"  # or "any", for kernels that mask with a finite number
    deterministic_backward: str = "never"  # or "always", or "flag": where `Case.deterministic` is set
    batch_invariant: bool = False  # a promise that a sequence's output has the same bits in every batch
    nan_in_unused_slots: bool = False  # whether cache slots that no sequence uses, or no index list names, may hold NaN
    dropout_step: float = 1 / 256  # how far the keep rate may be from 1 - p
    returns_keep: bool = False  # whether `forward` answers `Call.return_keep`
    differentiable_lse: bool = False

    # Its cost.
    max_scores: float = math.inf  # larger cases are skipped
    interpreted: bool = False  # it runs under Triton's interpreter, so checks make fewer calls
    compiles_per_shape: bool = False  # gets only a suite's `compile_share` of the cases
    compile_seconds: float = 0.0  # a first call may take this long, if that is more than the usual allowance

    packages: Sequence[str] = ()  # distributions whose versions the report records
    device: torch.device

    @functools.cached_property
    def _global_state(self) -> GlobalState:
        return GlobalState()

    def setup(self) -> None:
        """Imports the library, once `device` is set. Any exception makes the backend unavailable, with that reason."""

    def pack(self, call: Call) -> Call:
        """Returns a call with a quantised cache in the library's own format, as in `call.replace(k=..., k_scale=...)`.

        It runs before the call is watched or captured, so `bounds`, `stream` and `graph` see the packed tensors.
        """
        return call

    def forward(self, call: Call) -> Outputs:
        """Returns `out`, shaped like `call.q` with V's last size, and if `call.return_lse` the natural-log `lse`."""
        raise NotImplementedError

    def backward(self, call: Call, outputs: Outputs) -> Outputs:
        """Adds the gradients under `call.do`. By default they come from autograd."""
        if not outputs.out.requires_grad:
            raise Unsupported("has no backward: the output does not require grad")
        inputs = call.differentiable()
        grads = torch.autograd.grad(outputs.out, list(inputs.values()), call.do, allow_unused=True)
        # Autograd says None for an input that the output does not depend on, which is a claim that it is zero.
        pairs = zip(inputs.items(), grads, strict=True)
        return outputs.replace(**{name: torch.zeros_like(x) if grad is None else grad for (name, x), grad in pairs})

    def backward_from(self, call: Call, out: Tensor, lse: Tensor) -> Outputs:
        """Returns the gradients from an output and LSE that were computed elsewhere, as ring attention needs them."""
        raise Unsupported("has no backward that takes an output and its LSE")

    def merge(self, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Outputs | None:
        """Joins partial results (B, Sq, H, Dv) and (B, H, Sq) with the library's own function; None if it has none."""
        return None

    def unsupported(self, case: Case, *, lse: bool = False, gradients: bool = False) -> str:
        """Returns why this kind of call is not supported, or ""."""
        if case.dtype not in self.dtypes:
            return f"no {case.dtype}"
        for feature in features_of(case):
            if feature not in self.features and (gradients or feature != "bias_grad"):
                return f"no {feature}"
        tables = [self.limits, self.lse_limits if lse else {}, self.backward_limits if gradients else {}]
        return next((why for table in tables for text, why in table.items() if _selector(text).matches(case)), "")

    def costly(self, case: Case) -> str:
        """Returns why the case is costly, or "". A costly case runs only within a suite's `compile_share`."""
        return "compiles for each shape" if self.compiles_per_shape else ""

    def refusal(self, error: Exception, case: Case) -> str:
        """Returns the reason if the exception is a clean refusal, and "" if it is an `error`."""
        origin = origin_of(error)
        if origin is Origin.DEVICE:
            return ""
        if isinstance(error, Unsupported):
            return str(error) or "refused"
        listed = any(re.search(pattern, str(error)) for pattern in self.refusals)
        is_clean = origin in (Origin.CHECK, Origin.NATIVE, Origin.MISMATCH)
        return describe(error) if listed or (is_clean and UNUSUAL_LAYOUTS.matches(case)) else ""

    def dispatched(self) -> str:
        """Returns the kernel that served the last call, where the library chooses between several."""
        return ""

    def versions(self) -> dict[str, str]:
        found = {}
        for package in self.packages:
            try:
                found[package] = importlib.metadata.version(package)
            except importlib.metadata.PackageNotFoundError:
                continue
        return found

    def conventions(self) -> dict[str, str]:
        """Returns the conventions that the report records. A change between two runs shows in their diff."""
        found = {"layout": self.layout, "dead_output": self.dead_output}
        if "" not in self.lse_limits:
            found["dead_lse"] = " or ".join(f"{value:g}" for value in self.dead_lse) or "any"
        if not self.sink_in_lse:
            found["sink_in_lse"] = "no"
        return found

    def notes(self) -> list[str]:
        """Returns what a user should know about how the backend is run."""
        return []

    def script(self, case: Case, *, lse: bool, gradients: bool) -> str | None:
        """Returns Python source that calls the kernel without attncheck, for reproducers; None if there is none.

        It holds its own imports, reads variables named as the fields of `Call` (`q`, `cu_seqlens_q`, `scale`...), and
        sets `out` and, if asked, `lse` as `forward` would. Unless it sets `dq`, `dk` and `dv`, autograd gives them.
        """
        return None


# The words that each declaration may hold. A misspelt one would silently leave cases out.
_LISTS = {
    "devices": ("cpu", "cuda"),
    "dtypes": tuple(DTYPES),
    "features": tuple(FEATURES),
    "check_limits": tuple(CHECKS),
    "promises": ("graph", "compile"),
}
_CHOICES = {
    "layout": ("bshd", "bhsd", "sbhd", "hbsd", "bhds"),
    "dead_output": ("zero", "any"),
    "deterministic_backward": ("never", "always", "flag"),
}


def validate_declarations(backend: Backend) -> None:
    """Raises `UsageError` if the adapter declares something that attncheck does not know."""
    for name, valid in (_LISTS | _CHOICES).items():
        declared = getattr(backend, name)
        for word in [declared] if isinstance(declared, str) else declared:
            if word not in valid:
                where = f"{type(backend).__name__}.{name}"
                raise UsageError(f"{where} holds the unknown word {word!r}; {suggest(str(word), valid)}")
        if name in _LISTS and isinstance(declared, str):  # `in` would otherwise match a part of the word
            setattr(backend, name, (declared,))
