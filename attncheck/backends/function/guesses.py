"""Tests what attncheck only guessed about a function's parameters, so that a wrong guess is never called a fault."""

import dataclasses
import math
from typing import Any

import torch

from attncheck.attention.options import CAPS, OPTIONS
from attncheck.backends.function import support
from attncheck.backends.function.binding import Slot
from attncheck.backends.function.conventions import Conventions
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.first_call import CallSearch
from attncheck.backends.function.prober import FITS, Failed, Prober, distance, truth
from attncheck.backends.function.roles import ADDRESSING_ROLES, PLAIN_OPTIONS, ROLES
from attncheck.cases import Case
from attncheck.errors import UsageError

_LOW_SCORE = -16.0  # beside which a sink of 0 takes all the weight
_HIGH_SINK = 7.0  # which takes most of the weight from a probe's keys
# For each option, changes to a case that give it a large effect. The first that the function can express is used.
_LOUD: dict[str, list[dict[str, Any]]] = {
    **{name: [{name: option.example}] for name, option in OPTIONS.items() if name in PLAIN_OPTIONS},
    "tree": [{"tree": "shared", "causal": side, "q_len": 16, "kv_len": 32} for side in ("bottom_right", "none")],
    "shared_kv": [{"shared_kv": True, "dim": 576, "v_dim": 512, "heads": 16, "kv_heads": 1}],
    "causal": [{"causal": "bottom_right"}, {"causal": "top_left"}],
    "window": [
        {"window": window, "causal": side}
        for window in ((3, 3), (3, 0), (3, -1), (-1, 3))
        for side in ("none", "bottom_right", "top_left")
    ],
    "scale": [{"scale": 0.02}],
    **{name: [{name: tight / 2}] for name, tight in CAPS.items()},
    "alibi": [{"alibi": "head", "causal": side} for side in ("bottom_right", "top_left", "none")],
    "mask": [{"mask": kind} for kind in ("leading", "padding")],
    "bias": [{"bias": shape} for shape in ("bhqk", "11qk", "b11k")],
    "q_offset": [{"causal": "bottom_right", "q_len": 64, "kv_len": 192}],
}


def always_has_a_sink(prober: Prober, conventions: Conventions, case: Case) -> bool:
    """Returns whether a required parameter for sinks reads None, which was attncheck's idea, as a sink of 0."""
    binding = prober.binding
    if not binding.requires("sinks") or case.sinks or case.fp8 or "none" in binding["sinks"].types:
        return False
    prober.topic = "sinks"
    problem = prober.problem(case)
    low = problem.replace(q=torch.full_like(problem.q, _LOW_SCORE / math.sqrt(case.dim)), k=torch.ones_like(problem.k))
    return prober.distance(conventions, case, low) > FITS


def take_lengths_as_packed(prober: Prober, declaration: Declaration) -> bool:
    """Rebinds a function's only tensor of lengths, if it turns out to split packed inputs. Returns whether it does."""
    binding = prober.binding
    own = [slot for slot in binding.slots if slot.role in ADDRESSING_ROLES]
    if len({slot.role for slot in own}) != 1 or own[0].role not in ("q_lens", "kv_lens") or not own[0].required:
        return False
    if own[0].name in declaration.names or declaration.conventions.get("layout", "(bs)hd") != "(bs)hd":
        return False
    slots = [dataclasses.replace(s, role="packed_lens", guessed=True) if s in own else s for s in binding.slots]
    other = dataclasses.replace(prober, binding=dataclasses.replace(binding, slots=slots))
    found = CallSearch(other, Conventions({"packed_layout": "(bs)hd"}), "packed", declaration).run()
    if found is None or found.case.batch == 1:
        return False
    prober.binding = other.binding
    return True


def confirm(prober: Prober, conventions: Conventions, case: Case, remarks: list[str]) -> Conventions:
    """Returns the conventions, with the roles from near names that their effect does not bear out set aside."""
    for slot in prober.binding.slots:
        prober.topic = f"what {slot.name} means"
        is_open = slot.guessed and slot.role not in conventions["unconfirmed"].split()
        if is_open and slot.role and not _has_its_effect(prober, conventions, case, slot):
            conventions = conventions.without_role(slot.role)
            remarks.append(
                f"{slot.name} is named like {slot.role}, but does not act like it. If it should, declare "
                f'@attncheck.backend(names={{"{slot.name}": "{slot.role}"}}) and it is judged so.'
            )
    return conventions


def mending_flags(prober: Prober, conventions: Conventions, case: Case) -> list[str]:
    """Returns a remark for each untested flag whose other value makes a wrong output right."""
    binding, problem = prober.binding, prober.problem(case, quiet=False)
    flags = [slot for slot in binding.slots if slot.name in binding.untested and isinstance(slot.default, bool)]
    prober.topic = "its flags"
    if not flags or prober.distance(conventions, case, problem) < FITS:
        return []
    remarks = []
    for slot in flags:
        flipped = dataclasses.replace(binding, args={**binding.args, slot.name: not slot.default})
        if dataclasses.replace(prober, binding=flipped).distance(conventions, case, problem) < FITS:
            remarks.append(
                f"Its output is attention with --arg {slot.name}={not slot.default}. If {slot.name}={slot.default} is "
                "meant to compute something else, add that."
            )
    return remarks


def _has_its_effect(prober: Prober, conventions: Conventions, usual: Case, slot: Slot) -> bool:
    role = slot.role or ""
    option = ROLES[role].option or role
    if option == "dropout":
        return _drops(prober, conventions, usual)
    if option not in _LOUD or (option == "causal" and usual.q_len == 1):
        return True
    if option == "q_offset" and slot.name.lower() in ("start_q", "q_offset"):
        return True
    case = _expressible(prober, conventions, usual, _LOUD[option])
    if case is None:
        return False
    problem = prober.problem(case, quiet=option not in ("scale", *CAPS))
    if option == "sinks":
        problem = problem.replace(sinks=problem.sinks / 4 + _HIGH_SINK)
    return prober.distance(conventions, case, problem) < FITS


def _expressible(prober: Prober, conventions: Conventions, usual: Case, changes: list[dict[str, Any]]) -> Case | None:
    features = support.features(prober.binding, conventions)
    limits = support.limits(prober.binding, conventions, Declaration())
    for change in sorted(changes, key=lambda change: change.get("causal") == "none" and "causal" in features):
        try:
            case = usual.replace(**change)
        except UsageError:
            continue
        if support.takes(prober.binding, conventions, features, limits, case):
            return case
    return None


def _drops(prober: Prober, conventions: Conventions, usual: Case) -> bool:
    if usual.paged:
        return False
    case = usual.replace(dropout=0.5)
    try:
        got = prober.output(conventions, case, prober.problem(case))
    except Failed:
        return False
    return distance(got, truth(prober.problem(usual))) > FITS
