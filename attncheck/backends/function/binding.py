"""Gives each parameter of a function a role, a value from the user, or neither."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from attncheck.backends.function.roles import BACKWARD_ROLES, ROLE_OF_NAME, ROLES
from attncheck.backends.function.target import Target
from attncheck.errors import UsageError, suggest

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# A usual name with a default of another kind means something else: `mask=False`, `scale=True`, `sink=4`.
_DEFAULT_TYPES = {
    "data": (),
    "tensor": (),
    "function": (),
    "flag": (bool, int),
    "number": (int, float, tuple, list),
    "size": (int,),
}


@dataclass(frozen=True)
class Slot:
    parameter: Parameter
    role: str | None = None
    constructor: bool = False

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def default(self) -> Any:
        return self.parameter.default

    @property
    def required(self) -> bool:
        return self.default is Parameter.empty

    @property
    def annotation(self) -> str:
        return "" if self.parameter.annotation is Parameter.empty else str(self.parameter.annotation).lower()


@dataclass(frozen=True)
class Binding:
    target: Target
    slots: list[Slot]  # in the order of the signature
    args: Mapping[str, Any] = field(default_factory=dict)

    def __contains__(self, role: str) -> bool:
        return any(slot.role == role for slot in self.slots)

    def __getitem__(self, role: str) -> Slot:
        return next(slot for slot in self.slots if slot.role == role)

    def requires(self, *roles: str) -> bool:
        return any(slot.role in roles and slot.required for slot in self.slots)

    def first(self, *roles: str) -> str:
        """The first of these roles that is bound, or ""."""
        return next((role for role in roles if role in self), "")

    @property
    def untested(self) -> list[str]:
        return [slot.name for slot in self.slots if slot.role is None and slot.name not in self.args]


def bind(
    target: Target,
    label: str,
    names: Mapping[str, str | None],
    args: Mapping[str, Any],
    *,
    backward: bool = False,
    shared_with: Binding | None = None,
) -> Binding:
    """`names` and `args` serve a forward and its separate backward alike, and each name must belong to one of them."""
    elsewhere = [slot.name for slot in shared_with.slots] if shared_with else []
    slots = _slots(target, [] if backward else [name for name in (*names, *args) if name not in elsewhere], label)
    roles: dict[int, str] = {}
    for declared in (True, False):  # a role that the user gave away is not found again by name
        for index, slot in enumerate(slots):
            if slot.name not in args and (slot.name in names) == declared:
                role = names[slot.name] if declared else _usual_role(slot, backward)
                if role and role not in roles.values():
                    roles[index] = role
    if not backward:
        _place_inputs(slots, roles, [*names, *args], label)
    if "page_table" in roles.values() and "page_size" not in roles.values():
        # Elsewhere this name is the size of a tile.
        roles |= {i: "page_size" for i, s in enumerate(slots) if s.name == "block_size" and s.name not in args}
    binding = Binding(target, [Slot(s.parameter, roles.get(i), s.constructor) for i, s in enumerate(slots)], args)
    if missing := [slot.name for slot in binding.slots if slot.required and slot.name in binding.untested]:
        table = ", ".join(f'"{name}": "ROLE"' for name in missing)
        raise UsageError(
            f"{label} needs {', '.join(missing)}, which attncheck does not know. Give a value with "
            f"{' '.join(f'--arg {name}=VALUE' for name in missing)}, or a role with "
            f"@attncheck.backend(names={{{table}}}); {suggest(missing[0], ROLES)}"
        )
    return binding


def _slots(target: Target, mentioned: list[str], label: str) -> list[Slot]:
    """The named parameters, and a keyword for each other name that the user gave, if `**kwargs` takes it."""
    kinds = [p.kind for p in target.parameters]
    slots = [Slot(p) for p in target.parameters if p.kind not in _VARIADIC]
    if Parameter.VAR_POSITIONAL in kinds and not any(s.parameter.kind != Parameter.KEYWORD_ONLY for s in slots):
        slots[:0] = [Slot(Parameter(name, Parameter.POSITIONAL_ONLY)) for name in "qkv"]
    slots += [Slot(p, constructor=True) for p in target.constructor or () if p.kind not in _VARIADIC]
    for name in mentioned:
        if all(slot.name != name for slot in slots):
            if Parameter.VAR_KEYWORD not in kinds or not name.isidentifier():
                raise UsageError(f"{label} has no parameter {name!r}; {suggest(name, [s.name for s in slots])}")
            slots.append(Slot(Parameter(name, Parameter.KEYWORD_ONLY, default=None)))
    return slots


def _usual_role(slot: Slot, backward: bool) -> str | None:
    name = slot.name.lower().strip("_")
    is_flag = isinstance(slot.default, bool) or slot.annotation in ("bool", "<class 'bool'>")
    if name == "causal_mask" and not is_flag:
        return "mask"
    role = ROLE_OF_NAME.get(name)
    if role is None or (role in BACKWARD_ROLES and not backward):
        return None
    kind = ROLES[role].kind
    if is_flag and kind != "flag":
        return None
    if slot.required:
        return role
    if slot.default is None:  # a buffer that may be left out is; so is a size that the function can work out
        optional = role in ("out", "lse", "dq", "dk", "dv") or (kind == "size" and not ROLES[role].option)
        return None if optional and not backward else role
    return role if isinstance(slot.default, _DEFAULT_TYPES[kind]) else None


def _place_inputs(slots: list[Slot], roles: dict[int, str], mentioned: list[str], label: str) -> None:
    """Inputs with unusual names are the first parameters that have no other role."""
    found = set(roles.values())
    wanted = "" if "qkv" in found else "q" if "kv" in found else "qkv"
    free = [i for i, s in enumerate(slots) if i not in roles and s.name not in mentioned and not s.constructor]
    for role in wanted:
        if role not in found:
            if not free or not slots[free[0]].required:
                raise UsageError(
                    f"{label} has no parameter for {role}: it must take q, k and v. Wrap it in a function that does, "
                    f'or say which is which with @attncheck.backend(names={{"NAME": "{role}"}})'
                )
            roles[free.pop(0)] = role
