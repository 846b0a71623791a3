"""Learns a function's conventions from a few calls.

Only what libraries really differ in is a convention. Where an answer fits none, the usual one stays, and the run then
shows the fault.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attncheck import ref
from attncheck.attention import layouts
from attncheck.backends.function import support, unchecked
from attncheck.backends.function.advice import cannot_call
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import CRASHED, Conventions, storage_key
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.first_call import CallSearch, Found, likely_layout, sizes_of
from attncheck.backends.function.options import OptionProbe, usual_window
from attncheck.backends.function.prober import FITS, Failed, Prober, distance, tensors_in
from attncheck.backends.refusal import Origin, describe, origin_of
from attncheck.cases import Case
from attncheck.errors import UsageError

_LAYOUT_KEYS = ("layout", "kv_layout", "out_layout", "lse_layout")
_LSE_FITS = 0.02  # relative; a bf16 LSE is within 0.004, and the other base is 0.3 away
_NAN_SPREADS = (
    " A backward spreads their NaN to dK and dV, which fails all the same; --assume 'mask!=rows' leaves out the masks"
    " that make such rows."
)


def declared_conventions(binding: Binding, declaration: Declaration) -> Conventions:
    """Declared layouts are those of the first storage that the function takes, and "no LSE" holds for all."""
    storages = support.storages(binding)
    if not storages:
        raise UsageError(
            "a function with a page table needs the lengths of the keys too; say which parameter takes them with "
            '@attncheck.backend(names={"NAME": "kv_lens"})'
        )
    known: dict[str, str] = {}
    for key, value in declaration.conventions.items():
        shared = storages if value == "none" else storages[:1]
        known |= {storage_key(key, storage): value for storage in shared} if key in _LAYOUT_KEYS else {key: value}
    if "mask" in known:
        known[binding.first("mask", "padding_mask", "bias") or "mask"] = known.pop("mask")
    if "causal" in known and not binding.first("causal", *support.WINDOW_ROLES, "alibi"):
        known["always_causal"] = "yes"
    if declaration.backward:
        known["backward"] = "separate"
    return Conventions(known)


def guess(binding: Binding) -> Conventions:
    """The most likely conventions, without a call."""
    layout = likely_layout(binding)
    known = {"probe": CRASHED, "window": usual_window(binding)[0]}
    known["layout"] = "(bs)hd" if "packed_k" in support.stored_options(binding, "dense") else layout
    known["causal"] = "bottom_right" if layout == "bshd" else "top_left"
    if "module" in binding:
        known |= {"out_layout": "bshd", "mask": "additive"}
    return Conventions(known)


def probe(prober: Prober, declaration: Declaration, label: str) -> tuple[Conventions, list[str]]:
    """The conventions, and remarks that only this probing can make. Raises `UsageError` if no call succeeds."""
    conventions = declared_conventions(prober.binding, declaration)
    cases: list[Case] = []
    failed: list[CallSearch] = []
    for storage in support.storages(prober.binding):
        if storage == "padded":
            continue
        search = CallSearch(prober, conventions, storage, declaration)
        if found := search.run(cases[0] if cases else None):
            conventions = found.conventions
            cases.append(found.case)
            _require_attention(prober.binding, found, label)
        else:
            failed.append(search)
    if not cases:
        raise UsageError(cannot_call(label, failed[0])) from failed[0].errors[0][2]
    conventions |= {"probe": cases[0].id}
    if failed:
        conventions |= {"refused": " ".join(search.storage for search in failed)}

    options = OptionProbe(prober, conventions, cases[0])
    conventions = options.probe()
    for case in cases:
        conventions |= _lse(prober, conventions, case)
    conventions |= _dead_rows(prober, conventions, cases[0], options.remarks)
    if "backward" not in conventions.known:
        conventions |= {"backward": _backward(prober, conventions, cases[0])}
    if prober.launcher.interpreted:  # on a GPU, one stray access would cost the context, and all that was found
        options.remarks += unchecked.remarks(prober, conventions, declaration, cases[0])
    refusals = [f"Not tested with {each.storage} tensors: {describe(each.errors[0][2])}" for each in failed]
    return conventions, refusals + options.remarks


def _require_attention(binding: Binding, found: Found, label: str) -> None:
    module = binding.target.module
    if found.distance >= FITS and module is not None and any(weight.ndim > 1 for weight in module.parameters()):
        raise UsageError(
            f"{label} has weights, so its output is not the attention of its inputs; name the function that it calls "
            "on the projected q, k and v"
        )


def _lse(prober: Prober, conventions: Conventions, case: Case) -> dict[str, str]:
    key, binding = storage_key("lse_layout", case.storage), prober.binding
    declared = conventions.known.get(key)
    may_have_one = "lse" in binding or "return_lse" in binding or "out" in binding or conventions["out_item"]
    if declared == "none" or not may_have_one:
        return {}
    problem = prober.problem(case, quiet=False)
    true, sizes = ref.truth(problem.replace(do=None)).lse, sizes_of(problem, case.storage)
    assert true is not None
    true = true.transpose(0, 1).reshape(1, sizes["h"], -1) if case.packed_queries else true
    candidates = [declared] if declared else [layout + tail for tail in ("", "1") for layout in layouts.LSES]
    if case.packed_queries:  # a batch of one, in which several layouts have the same shape
        candidates.sort(key=lambda layout: "(bs)" not in layout)

    readings: list[tuple[dict[str, str], Tensor]] = []
    returned: dict[str, Tensor] | None = None
    # A buffer has the layout that it is given, so there the function has to be asked once for each.
    for buffer_layout in ["none", *candidates[:5]] if "lse" in binding and not declared else [declared or "none"]:
        try:
            trial = conventions | {key: buffer_layout}
            _, (result, _, buffer) = prober.run(trial, case, problem, raw=True, return_lse=True)
        except Failed:
            continue
        returned = tensors_in(result) if buffer is None else {"[1]": buffer}
        if buffer is None and "out" not in binding:
            returned.pop(conventions["out_item"] or "[0]", None)
        for item, x in returned.items():
            for layout in candidates:
                lse = layouts.read(x[..., : sizes["s"]] if layout[-1] == "s" and x.ndim else x, layout, sizes, "bhs")
                if lse is not None and item:
                    readings.append(({key: layout, "lse_item": item}, lse))
        for base, factor in {"e": 1.0, "2": math.log(2)}.items():
            fitting = [found for found, lse in readings if distance(lse.double() * factor, true) < _LSE_FITS]
            if fitting:
                return fitting[0] | {"lse_base": conventions.known.get("lse_base", base)}

    # None is right. One tensor of the right shape is a wrong LSE; several are other statistics, such as max and sum.
    promised = "return_lse" in binding and "lse" in binding["return_lse"].name.lower()
    if readings and (promised or declared or len({found["lse_item"] for found, _ in readings}) == 1):
        return min(readings, key=lambda reading: distance(reading[1], true))[0]
    ignored = promised and returned is not None and set(returned) <= {""}
    return {key: "h(bs)" if case.packed_queries else "bhs"} if ignored and not declared else {}


def _dead_rows(prober: Prober, conventions: Conventions, case: Case, remarks: list[str]) -> dict[str, str]:
    """The LSE of a row without keys is whatever the function says, short of NaN. Its output must be zero."""
    has_lse = conventions.layout("lse", case.storage) != "none"
    features = support.features(prober.binding, conventions)
    variants = []
    if "causal" in features and "bottom_right" in features:
        variants.append(case.replace(causal="bottom_right", q_len=2 * case.kv_len))
    if "mask" in features and case.storage == "dense":
        variants.append(case.replace(mask="rows"))
    limits = support.limits(prober.binding, conventions, Declaration())
    values, zero, finite = set[float](), True, True
    for variant in variants:
        if support.declined(prober.binding, conventions, limits, variant):
            continue
        problem = prober.problem(variant)
        try:
            _, (out, lse, _) = prober.run(conventions, variant, problem, return_lse=has_lse)
        except Failed:
            continue
        dead = ~ref.rows_with_keys(problem).expand(problem.shape[:3])
        rows = out.reshape(*problem.q.shape[:3], -1).transpose(1, 2)[dead].float()
        zero, finite = zero and not rows.any(), finite and bool(rows.isfinite().all())
        if lse is not None:
            lse = lse.unflatten(1, (variant.batch, -1)).transpose(0, 1) if case.packed_queries else lse
            values |= set(lse[dead].float().unique().tolist())
    found = {}
    if not zero and "module" in prober.binding and "dead_output" not in conventions.known:
        found["dead_output"] = "any"  # transformers masks with a finite number, which leaves such rows undefined
    elif not zero and conventions["dead_output"] == "zero":
        remarks.append(
            "A row without keys does not come out as zero, which fails. If such rows are never used, declare "
            '@attncheck.backend(dead_output="any").' + ("" if finite else _NAN_SPREADS)
        )
    if not has_lse or "dead_lse" in conventions.known:
        return found
    # A finite stand-in for -inf changes with the dtype and the lengths.
    if not values or any(math.isfinite(value) and value != 0 for value in values):
        return found | {"dead_lse": "any"}
    allowed = sorted({-math.inf, *(value + 0.0 for value in values if not math.isnan(value))})
    return found | {"dead_lse": " or ".join(f"{value:g}" for value in allowed)}


def _backward(prober: Prober, conventions: Conventions, case: Case) -> str:
    """A hand-written backward is not run here: a fault in it should cost a case, not the probing."""
    problem = prober.problem(case)
    if case.fp8 or problem.do is None:
        return "none"
    try:
        call, (out, _, _) = prober.run(conventions, case, problem, gradients=True)
        if not out.requires_grad:
            return "none"
        if (function := _autograd_function(out)) is not None:
            base = torch.autograd.Function
            return "none" if (function.backward, function.vjp) == (base.backward, base.vjp) else "custom"
        with prober.guarded():
            torch.autograd.grad(out, [call.q, call.k, call.v], call.do, allow_unused=True)
    except Failed as failure:
        return "none" if origin_of(failure.error) is Origin.IN_PLACE else "custom"
    return "autograd"


def _autograd_function(out: Tensor) -> Any:
    """An `autograd.Function` that the output came through, or None."""
    seen, waiting = set(), [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                return node._forward_cls  # type: ignore[attr-defined]
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return None
