"""Learns a function's conventions from a few calls.

Only what libraries really differ in is a convention. Where an answer fits none, the usual one stays, and the run then
shows the fault.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attncheck import ref
from attncheck.attention.option import NEVER_OFF
from attncheck.backends.function import addressing, advice, guesses, misfits, support
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import BIND, CRASHED, Conventions, form_of, storage_key
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.demands import asserted_sizes
from attncheck.backends.function.first_call import CallSearch, Found
from attncheck.backends.function.forms import likely_layout
from attncheck.backends.function.lse import find_lse, sink_in_lse
from attncheck.backends.function.options import OptionProbe, usual_window
from attncheck.backends.function.prober import FITS, Failed, Prober, distance, truth
from attncheck.backends.function.roles import WINDOW_ROLES
from attncheck.backends.function.source import needs_idle_value
from attncheck.backends.function.tf32 import uses_tf32
from attncheck.backends.refusal import Origin, describe, origin_of
from attncheck.backends.spec import Fatal
from attncheck.cases import Case
from attncheck.errors import UsageError

_LAYOUT_KEYS = ("layout", "kv_layout", "out_layout", "lse_layout")


def declared_conventions(binding: Binding, declaration: Declaration) -> Conventions:
    """Declared layouts are those of the first storage that the function takes, and "no LSE" holds for all.

    A layout that joins the sequences holds for packed tensors too, of which dense ones are then a special case.
    """
    storages = addressing.storages(binding)
    if not storages:
        raise UsageError(
            "a function with a page table needs the lengths of the keys too; say which parameter takes them with "
            '@attncheck.backend(names={"NAME": "kv_lens"})'
        )
    known: dict[str, str] = {}
    for key, value in declaration.conventions.items():
        shared = storages if value == "none" else storages[:1]
        if shared == ["dense"] and "packed" in storages and "(bs)" in value:
            shared = ["dense", "packed"]
        known |= {storage_key(key, storage): value for storage in shared} if key in _LAYOUT_KEYS else {key: value}
    if "mask" in known:
        known[binding.first("mask", "padding_mask", "bias") or "mask"] = known.pop("mask")
    if "causal" in known and not binding.first("causal", *WINDOW_ROLES, "alibi"):
        known["always_causal"] = "yes"
    if declaration.backward:
        known["backward"] = "separate"
    return Conventions(known)


def guess(binding: Binding) -> Conventions:
    """Returns the most likely conventions, without a call."""
    layout = likely_layout(binding)
    known = {"probe": CRASHED, "window": usual_window(binding)[0]}
    known["layout"] = "(bs)hd" if "packed_k" in addressing.stored_options(binding, "dense") else layout
    known["causal"] = "bottom_right" if layout == "bshd" else "top_left"
    if "module" in binding:
        known |= {"out_layout": "bshd", "mask": "additive"}
    return Conventions(known)


def probe(prober: Prober, declaration: Declaration, label: str) -> tuple[Conventions, list[str]]:
    """Returns the conventions, and remarks that only this probing can make.

    Raises `UsageError` if no call succeeds, or if the layout would be only a guess.
    """
    rejected = [slot.name for slot in prober.binding.optional_guesses if needs_idle_value(slot)]
    try:
        conventions, cases, remarks = _first_calls(prober, declaration, label)
        rejected = []
        # With one sequence, or one query for each, packed inputs can pass for dense ones.
        is_narrow = bool(cases) and 1 in (cases[0].batch, cases[0].q_len)
        is_rebound = is_narrow and guesses.take_lengths_as_packed(prober, declaration)
    except UsageError:
        prober.binding = prober.binding.without(rejected)  # their defaults may be what it needs
        if not (is_rebound := guesses.take_lengths_as_packed(prober, declaration) or bool(rejected)):
            raise
    if is_rebound:
        conventions, cases, remarks = _first_calls(prober, declaration, label)
    conventions |= {BIND + slot.name: slot.role or "" for slot in prober.binding.slots if slot.guessed}
    conventions |= dict.fromkeys((BIND + name for name in rejected), "none")
    if not cases:
        return guess(prober.binding) | conventions.known, remarks

    if guesses.always_has_a_sink(prober, conventions, cases[0]):
        conventions, cases = conventions | {"idle_sinks": NEVER_OFF}, [case.replace(sinks=True) for case in cases]
    conventions |= {"probe": cases[0].id}
    if sizes := asserted_sizes(prober.binding.target.source, cases[0]):
        conventions |= {"sizes": sizes}
    options = OptionProbe(prober, conventions, cases[0])
    conventions = guesses.confirm(prober, options.probe(), cases[0], options.remarks)
    remarks += guesses.mending_flags(prober, conventions, cases[0])
    prober.topic = "the LSE"
    for case in cases:
        conventions |= find_lse(prober, conventions, case)
    conventions |= sink_in_lse(prober, conventions, cases[0])
    prober.topic = "rows without keys"
    conventions |= _dead_rows(prober, conventions, cases[0], options.remarks)
    prober.topic = "the backward"
    if "backward" not in conventions.known:
        unpaged = min(cases, key=lambda case: case.paged)  # pages get no gradients
        conventions |= {"backward": _backward(prober, conventions, unpaged)}
    prober.topic = "its precision"
    if not declaration.precision and uses_tf32(prober, conventions, cases[0], declaration):
        conventions |= {"precision": "eager+tf32"}
    return conventions, remarks + options.remarks


def _first_calls(prober: Prober, declaration: Declaration, label: str) -> tuple[Conventions, list[Case], list[str]]:
    """Returns the layouts, a case that the function takes in each storage, and remarks on the other storages."""
    conventions = declared_conventions(prober.binding, declaration)
    calls: list[Found] = []
    failed: list[CallSearch] = []
    for storage in addressing.storages(prober.binding):
        if storage == form_of(storage):
            search = CallSearch(prober, conventions, storage, declaration)
            if found := search.run(calls[0] if calls else None):
                conventions, calls = found.conventions, [*calls, found]
            else:
                failed.append(search)
    if not calls and not any(search.answers for search in failed) and (found := failed[0].run_combinations()):
        conventions, calls = found.conventions, [found]
        for search in [CallSearch(prober, conventions, each.storage, declaration) for each in failed[1:]]:
            if found := search.run(calls[0]):
                conventions, calls = found.conventions, [*calls, found]
        failed = [search for search in failed if all(search.storage != each.case.storage for each in calls)]

    fitted = calls[0] if calls else None
    for search in [search for search in failed if search.answers]:
        _require_attention(prober.binding, label)
        if found := misfits.confirmed_answer(search, fitted):
            conventions, calls = found.conventions | conventions.known | {"fit": "closest"}, [*calls, found]
            failed.remove(search)
    if not calls:
        if answered := next((search for search in failed if search.answers), None):
            closest = min(answered.answers, key=lambda found: found.distance)
            flags = guesses.mending_flags(prober, closest.conventions, closest.case)
            raise UsageError(advice.not_understood(label, answered, closest, flags))
        crashes = any(isinstance(error, Fatal) for *_, error in failed[0].errors)
        if crashes and (misfits.is_plain(failed[0]) or "layout" in declaration.conventions):
            return conventions, [], []  # no layout is to blame, and the cases will show where it crashes
        raise UsageError(advice.cannot_call(label, failed)) from failed[0].errors[0][2]
    if failed:
        conventions |= {"refused": " ".join(search.storage for search in failed)}
    remarks = [
        f"Not tested with {search.storage} tensors: "
        + ("its output fits no layout" if search.answers else describe(search.errors[0][2]))
        for search in failed
    ]
    return conventions, [found.case for found in calls], remarks


def _require_attention(binding: Binding, label: str) -> None:
    module = binding.target.module
    if module is not None and any(weight.ndim > 1 for weight in module.parameters()):
        raise UsageError(
            f"{label} has weights, so its output is not the attention of its inputs; name the function that it calls "
            "on the projected q, k and v"
        )


def _dead_rows(prober: Prober, conventions: Conventions, case: Case, remarks: list[str]) -> dict[str, str]:
    """Finds the LSE of a row without keys, which may be anything but NaN. Such a row's output must be zero."""
    has_lse = conventions.layout("lse", case.storage) != "none"
    features = support.features(prober.binding, conventions)
    variants = []
    if "causal" in features and "bottom_right" in features:
        variants.append(case.replace(causal="bottom_right", q_len=2 * case.kv_len))
    if "mask" in features and case.storage == "dense":
        variants.append(case.replace(mask="rows"))
    limits = support.limits(prober.binding, conventions, Declaration())
    values, zero = set[float](), True
    for variant in variants:
        if support.declined(prober.binding, conventions, limits, variant):
            continue
        problem = prober.problem(variant)
        try:
            _, (out, lse, _) = prober.run(conventions, variant, problem, return_lse=has_lse)
        except Failed:
            continue
        dead = ~ref.rows_with_keys(problem).expand(problem.shape[:3])
        rows = out.reshape(*problem.q.shape[:3], -1).transpose(1, 2)
        # If the other rows are wrong too, no declaration about these would mend the case.
        are_others_right = distance(rows[~dead], truth(problem).transpose(1, 2)[~dead]) < FITS
        zero = zero and not (rows[dead].float().any() and (are_others_right or "module" in prober.binding))
        if lse is not None:
            lse = lse.unflatten(1, (variant.batch, -1)).transpose(0, 1) if case.packed_queries else lse
            values |= set(lse[dead].float().unique().tolist())
    found = {}
    if not zero and "module" in prober.binding and "dead_output" not in conventions.known:
        found["dead_output"] = "any"  # transformers masks with a finite number, which leaves such rows undefined
    elif not zero and conventions["dead_output"] == "zero":
        remarks.append(
            'Rows without keys are not zero. If they are never used, declare @attncheck.backend(dead_output="any").'
        )
    if not has_lse or "dead_lse" in conventions.known:
        return found
    # A finite stand-in for -inf changes with the dtype and the lengths.
    if not values or any(math.isfinite(value) and value != 0 for value in values):
        return found | {"dead_lse": "any"}
    allowed = sorted({-math.inf, *(value + 0.0 for value in values if not math.isnan(value))})
    return found | {"dead_lse": " or ".join(f"{value:g}" for value in allowed)}


def _backward(prober: Prober, conventions: Conventions, case: Case) -> str:
    """Returns the kind of its backward. A hand-written one is not run here."""
    problem = prober.problem(case)
    if case.fp8 or problem.do is None or conventions["arrays"] != "torch":
        return "none"
    try:
        call, (out, _, _) = prober.run(conventions, case, problem, gradients=True)
        if not out.requires_grad:
            return "none"
        if (function := _autograd_function(out)) is not None:
            base = torch.autograd.Function
            return "none" if (function.backward, function.vjp) == (base.backward, base.vjp) else "custom"
        with prober.guarded("backward"):
            out.backward(call.do)
    except Failed as failure:
        return "none" if origin_of(failure.error) is Origin.IN_PLACE else "custom"
    return "autograd"


def _autograd_function(out: Tensor) -> Any:
    """Returns an `autograd.Function` that the output came through, or None."""
    seen, waiting = set(), [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            function = getattr(node, "_forward_cls", None)
            if function is not None and function.__module__ != "torch.utils.checkpoint":
                return function
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return None
