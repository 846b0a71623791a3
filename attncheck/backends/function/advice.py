"""What to tell a user whose function could not be called, or was not understood."""

import importlib.metadata
import math
import re
from collections.abc import Iterator, Sequence
from inspect import Parameter
from pathlib import Path

from attncheck.backends.function import first_call
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.documented import keywords_read
from attncheck.backends.function.first_call import CallSearch, Found
from attncheck.backends.function.roles import REPEATABLE_ROLES
from attncheck.backends.refusal import depth_of, describe, is_beyond_the_interpreter, own_lines
from attncheck.errors import is_out_of_memory

_LACKING = re.compile(r"SimpleNamespace' object has no attribute '(\w+)'")
# An error that no other call would avoid.
_OUTDATED = re.compile(
    r"module \\?'(torch|triton)[\w.]*\\?' has no attribute"
    r"|(Interpreter|Compilation)Error.*(got an unexpected keyword argument|is not defined|been removed)"
)
_NOT_FOR_THE_CPU = "with arguments from the 'CPU' backend"
_MODULE_WRAPPER = """It reads module.{lacks}, which its stand-in lacks. Name a wrapper that sets it, as in:
  def with_{lacks}(module, q, k, v, attention_mask, scaling, {lacks}):
      module.{lacks} = {lacks}
      return {name}(module, q, k, v, attention_mask, scaling=scaling)"""
_DECLARE = (
    'Declare what it takes, as in @attncheck.backend(layout="bshd", dtypes=["bf16"], dims=[96], '
    'assume="q_len==kv_len"), or wrap it in a function of q, k and v.'
)


def _name(binding: Binding, label: str, constructor: str = "") -> str:
    name = label.rpartition(":")[2] if ":" in label else getattr(binding.target.function, "__name__", "function")
    return name + binding.target.suffix + (f"({constructor})" if binding.target.constructor is not None else "")


def _place(error: BaseException) -> str:
    """Returns the last line of the function's own code that the error passed through, as "file:line", or ""."""
    return next((f"{Path(file).name}:{line}" for file, line in reversed(own_lines(error))), "")


def needs_values(label: str, binding: Binding) -> str:
    """Returns the message for required parameters without a role, with a wrapper to fill in."""
    unknown = binding.unknown
    passed = [s for s in binding.slots if s.role or s.required or s.parameter.kind == Parameter.POSITIONAL_ONLY]
    kept = [s for s in passed if s.role and s.name not in unknown and (s.required or s.role not in REPEATABLE_ROLES)]
    signature = [s.name for s in kept if s.required] + [f"{s.name}={s.default!r}" for s in kept if not s.required]

    def arguments(*, constructor: bool) -> Iterator[str]:
        for slot in (slot for slot in passed if slot.constructor == constructor):
            is_named = slot in kept or slot.name in unknown
            value = slot.name if is_named else repr(binding.args.get(slot.name, slot.default))
            yield value if slot.parameter.kind == Parameter.POSITIONAL_ONLY else f"{slot.name}={value}"

    function = _name(binding, label, ", ".join(arguments(constructor=True)))
    lines = [
        f"{label} needs {', '.join(unknown)}, which attncheck does not know.",
        f"For constants, add {' '.join(f'--arg {name}=VALUE' for name in unknown)}. "
        "Otherwise fill in this wrapper, and name it instead:",
        f"  def wrapper({', '.join(signature)}):",
        *(f"      {name} = ..." for name in unknown),
        f"      return {function}({', '.join(arguments(constructor=False))})",
    ]
    return "\n".join(lines)


def cannot_call(label: str, searches: Sequence[CallSearch]) -> str:
    """Describes the search that came furthest into the function, whichever storage it tried."""
    search = max(searches, key=lambda each: max((depth_of(error) for *_, error in each.errors), default=(False, [])))
    distinct: dict[str, str] = {}
    for case, layout, error in sorted(search.errors, key=lambda each: depth_of(each[2]), reverse=True):
        if (text := describe(error)) not in distinct:
            distinct[text] = ", ".join(filter(None, (_place(error), f"layout {layout}", str(case))))
    shown = [f"  {error} ({where})" for error, where in list(distinct.items())[:3]]
    time_limit = f" and {first_call.SECONDS:g} s" if search.timed_out else ""
    found = [f"{label} could not be called in {len(search.errors)} tries{time_limit}:", *shown]
    if search.binding.unknown:
        return "\n".join([needs_values(label, search.binding), "With None in their place, it raised:", *shown[:1]])
    if all(is_out_of_memory(error) for *_, error in search.errors):
        return "\n".join([*found, "Memory ran out even on the smallest calls. Free some, or run with --workers 1."])
    if outdated := next((text for text in distinct if _OUTDATED.search(text)), None):
        return "\n".join([f"{label} could not be called: {outdated}", _other_release(outdated)])
    for *_, error in search.errors:
        if reason := _whatever_the_call(error, is_the_only=len(distinct) == 1):
            at = f" ({place})" if (place := _place(error)) else ""
            lines = [f"{label} could not be called: {describe(error)}{at}", reason]
            return "\n".join([*lines, *_defaults(search.binding)])
    hints = [_DECLARE, *_about_parameters(search.binding)]
    if keywords := keywords_read(search.binding):
        hints.insert(0, f"It reads {', '.join(keywords)} from its keywords. Name a wrapper with the ones it needs.")
    if lacking := next(filter(None, map(_LACKING.search, distinct)), None):
        hints.insert(0, _MODULE_WRAPPER.format(name=_name(search.binding, label), lacks=lacking[1]))
    if search.prober.device.type == "cpu":
        hints.append("It was called with CPU tensors; if it needs a GPU, run with --device cuda.")
    return "\n".join([*found, *hints])


def _whatever_the_call(error: BaseException, *, is_the_only: bool) -> str:
    """Returns why no other layout, dtype or size would avoid the error, or ""."""
    if type(error) is NameError or isinstance(error, ImportError):
        return "The call is not at fault: its code uses a name or a module that does not exist here."
    if _NOT_FOR_THE_CPU in str(error):
        return "It uses an operator that has no CPU version. Run it on a GPU, with --device cuda."
    if is_beyond_the_interpreter(error):
        return "Triton's interpreter cannot run this kernel. Run it on a GPU, with --device cuda."
    if is_the_only and isinstance(error, NotImplementedError) and not str(error):
        return "It raised this on every call, so it may be a placeholder."
    return ""


def _other_release(error: str) -> str:
    library = "triton" if re.search("triton|InterpreterError|CompilationError", error) else "torch"
    return (
        "The call is not at fault: its code uses something that does not exist here. It may have been written for "
        f"another release of {library} than {importlib.metadata.version(library)}."
    )


def not_understood(label: str, search: CallSearch, best: Found, remarks: list[str]) -> str:
    if search.binding.unknown:
        return f"{needs_values(label, search.binding)}\nWith None in their place, its output is not attention."
    if "out" in search.binding and all(math.isclose(found.distance, 1) for found in search.answers):
        out = search.binding["out"].name
        found = f"{label} was not judged: it wrote nothing but zeros, if anything, into {out} on every call."
        return "\n".join([f"{found} It may have left them to another path.", *_about_parameters(search.binding)])
    q, kv = (best.conventions.layout(tensor, search.storage) for tensor in ("q", "kv"))
    return "\n".join(
        [
            f"{label} was not judged: its output is not attention in any layout that was tried, and nothing shows "
            "which layout it has. It is either wrong, or was called wrongly.",
            f"The closest was {search.storage} q {q} with k and v {kv}, off by {best.distance:.0%}. If that is right, "
            f'declare @attncheck.backend(layout="{q}", kv_layout="{kv}") and it is judged so.',
            *remarks,
            *_about_parameters(search.binding),
        ]
    )


def _about_parameters(binding: Binding) -> list[str]:
    guessed = ", ".join(f"{s.name} as {s.role}" for s in binding.slots if s.guessed and s.name != s.role)
    given = f'It was given {guessed}. @attncheck.backend(names={{"NAME": "ROLE"}}) corrects that.'
    return [given] * bool(guessed) + _defaults(binding)


def _defaults(binding: Binding) -> list[str]:
    options = " ".join(f"--arg {name}=VALUE" for name in dict.fromkeys(binding.untested))
    return [f"These keep their defaults unless given: {options}"] * bool(options)
