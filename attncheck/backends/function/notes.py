"""What a user is told about how a function was bound and what probing found."""

from attncheck.backends.function import addressing, support
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import CRASHED, Conventions, form_of
from attncheck.backends.function.documented import keywords_read
from attncheck.backends.function.options import usual_window
from attncheck.backends.function.roles import MATRIX_ROLES, ROLES, WINDOW_ROLES

_MAX_LISTED = 8
_MATRIX = {
    "bool": "boolean, True is visible",
    "additive": "added to the scores",
    "both": "boolean or additive",
    "ones": "1.0 is visible",
    "hidden": "boolean, True is HIDDEN",
}
_BACKWARD = {"custom": "its own backward", "autograd": "backward by autograd", "separate": "a separate backward"}


def describe(binding: Binding, conventions: Conventions, declared: Conventions) -> list[str]:
    """Returns warnings first, then the conventions in one line."""
    notes = _warnings(binding, conventions, declared)
    notes.append(f"Called with {'; '.join(_facts(binding, conventions))}.")
    if support.decodes(binding, conventions):
        notes.append("It takes one query for each sequence.")
    idle = [role for role in (*MATRIX_ROLES, "dropout") if role in binding and conventions[role] == "none"]
    if conventions["window"] == "none":
        idle.append(binding.first(*WINDOW_ROLES))
    idle += conventions["unconfirmed"].split()
    names = binding.unknown + [binding[role].name for role in idle if role] + binding.untested + keywords_read(binding)
    if untested := list(dict.fromkeys(names)):
        more = f" and {len(untested) - _MAX_LISTED} more" if len(untested) > _MAX_LISTED else ""
        notes.append(f"Untested parameters: {', '.join(untested[:_MAX_LISTED])}{more}. --arg NAME=VALUE sets one.")
    return notes


def _warnings(binding: Binding, conventions: Conventions, declared: Conventions) -> list[str]:
    notes = []
    if conventions["probe"] == CRASHED:
        notes.append(
            "Probing crashed or hung, so whatever was not declared is a guess. If a guess is wrong, declare it, as in "
            '@attncheck.backend(layout="bshd", causal="bottom_right").'
        )
    if conventions["fit"] == "closest":
        notes.append(
            "Its output fits no known convention. If the layout below is wrong, declare it with "
            '@attncheck.backend(layout="...").'
        )
    if binding.target.compiled:
        notes.append(
            "torch.compile runs it eagerly once it has compiled torch._dynamo.config.recompile_limit variants, so most "
            "cases do not test compiled code. Raise that limit in your file, and narrow the run with --select."
        )
    if conventions["lse_base"] == "2" and "lse_base" not in declared.known:
        notes.append(
            "Its LSE is in base 2, and is judged as such. Code that merges partial results usually expects the natural "
            'log; if that was meant, declare @attncheck.backend(lse_base="e") and it fails.'
        )
    if conventions["sink_in_lse"] == "no" and "sink_in_lse" not in declared.known:
        notes.append(
            "Its LSE leaves the sink out, and is judged so. If the sink should count, declare "
            "@attncheck.backend(sink_in_lse=True) and it fails."
        )
    count = conventions["window"]
    if count in ("left", "keys") and {"left", "keys"} <= set(usual_window(binding)) and "window" not in declared.known:
        name = binding[binding.first(*WINDOW_ROLES)].name
        seen, other = ("W", "left") if count == "keys" else ("W + 1", "keys")
        notes.append(
            f"With {name}=W a query sees {seen} keys up to its own, and is judged so: libraries count both ways. If "
            f'that is off by one, declare @attncheck.backend(window="{other}") and it fails.'
        )
    return notes


def _facts(binding: Binding, conventions: Conventions) -> list[str]:
    facts, unconfirmed = [], conventions["unconfirmed"].split()
    for storage in addressing.storages(binding):
        if storage == form_of(storage) and storage not in conventions["refused"].split():
            q, kv, out, lse = (conventions.layout(tensor, storage) for tensor in ("q", "kv", "out", "lse"))
            inputs = f"{storage} inputs {q}" if q == kv else f"{storage} q {q}, k and v {kv}"
            facts.append(f"{inputs}, output {out}, " + ("no LSE" if lse == "none" else f"LSE {lse}"))
    if "causal" in binding or conventions["always_causal"] == "yes":
        alignment = conventions["causal"].replace("square", "for equal lengths only")
        alignment = "top_left" if "q_offset" in unconfirmed else alignment
        facts.append(f"{'always ' * (conventions['always_causal'] == 'yes')}causal {alignment}")
    for role in MATRIX_ROLES:
        if role in binding and conventions[role] != "none" and role not in unconfirmed:
            facts.append(f"{binding[role].name} {_MATRIX[conventions[role]]}")
    facts += ["q scaled beforehand"] * (conventions["prescaled_q"] == "yes")
    facts += ["heads grouped round-robin"] * (conventions["head_groups"] == "round_robin")
    facts.append(_BACKWARD.get(conventions["backward"], "no backward"))
    options = [slot for slot in binding.slots if slot.role and ROLES[slot.role].kind not in ("data", "setting")]
    options = [slot for slot in options if slot.role not in unconfirmed]
    if bound := [slot.name if slot.name == slot.role else f"{slot.name} ({slot.role})" for slot in options]:
        facts.append(f"options {', '.join(bound)}")
    if conventions["precision"] != "eager":
        facts.append("TF32 on float32 inputs")
    return facts
