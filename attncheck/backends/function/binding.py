"""Gives each parameter of a function a role, a value from the user, or neither."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

from attncheck.backends.function.near_names import copied_name, names_a_cache, near_role
from attncheck.backends.function.roles import (
    BACKWARD_ROLES,
    INDEX_ROLES,
    REPEATABLE_ROLES,
    ROLE_OF_NAME,
    ROLES,
    UNKNOWN_ROLES,
    WINDOW_ROLES,
)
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
    "setting": (str,),
}
# Names that are one number for the batch, or one for each sequence.
_EITHER = {"q_len": "q_lens", "kv_len": "kv_lens"}
_AS_A_NUMBER = {"q_lens": "q_len", "kv_lens": "kv_len", "prefix_lens": "q_offset"}
_AS_A_NUMBER |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens", "starts"), "q_offset")
_LETTERS = {"b": "batch", "dk": "dim", "dv": "v_dim"}
# Roles that make sense only beside one of some others. Elsewhere `rope_dim`, say, is the part that RoPE rotates.
_NEEDS = {
    "list_lens": {"index_lists"},
    "table_stride": {"page_table"},
    **{role: {"latent_dim", "ckv", "nope_dim", "pe_dim", "v_dim"} - {role} for role in ("pe_dim", "nope_dim")},
}
_RAGGED_ROLES = ("page_table", "kv_indices", "starts")


@dataclass(frozen=True)
class Slot:
    parameter: Parameter
    role: str | None = None
    constructor: bool = False
    guessed: bool = False  # the role comes from a near name, so an answer must bear it out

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
    def types(self) -> set[str]:
        """The words of its annotation and the type of its default, in lower case, such as "tensor" and "none"."""
        text = "" if self.parameter.annotation is Parameter.empty else str(self.parameter.annotation)
        text += "" if self.required else f" {type(self.default).__name__}"
        text = re.sub(r"optional|nonetype", " none ", text.lower().replace("tensor", " tensor "))
        return set(re.findall(r"[a-z]+", text)) - {"class", "typing", "torch", "union"}

    @property
    def is_flag(self) -> bool:
        return self.types - {"none"} == {"bool"}

    @property
    def is_list(self) -> bool:
        return "tensor" not in self.types and (self.name.endswith("_list") or bool(self.types & {"list", "sequence"}))

    @property
    def is_number(self) -> bool:
        return bool(self.types - {"none"}) and self.types <= {"int", "float", "none"}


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
        """Returns the first of these roles that is bound, or ""."""
        return next((role for role in roles if role in self), "")

    def without(self, names: Collection[str]) -> "Binding":
        """Returns the binding in which these parameters have no role."""
        return replace(
            self, slots=[Slot(s.parameter, None, s.constructor) if s.name in names else s for s in self.slots]
        )

    @property
    def untested(self) -> list[str]:
        return [slot.name for slot in self.slots if slot.role is None and slot.name not in self.args]

    @property
    def unknown(self) -> list[str]:
        """The required parameters that attncheck knows nothing about."""
        return [
            s.name for s in self.slots if s.required and s.role in (None, *UNKNOWN_ROLES) and s.name not in self.args
        ]

    @property
    def optional_guesses(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.guessed and not slot.required]


def bind(
    target: Target,
    label: str,
    names: Mapping[str, str | None],
    args: Mapping[str, Any],
    *,
    backward: bool = False,
    shared_with: Binding | None = None,
) -> Binding:
    """Returns the roles: those that the user gave, then those of usual names, then those of near names.

    `names` and `args` serve a forward and its separate backward alike, and each name must belong to one of them.
    """
    elsewhere = [slot.name for slot in shared_with.slots] if shared_with else []
    slots = _slots(target, [] if backward else [name for name in (*names, *args) if name not in elsewhere], label)
    free = {i: slot for i, slot in enumerate(slots) if slot.name not in args and slot.name not in names}
    usual = {i: _usual_role(slot) for i, slot in free.items()}
    near = {i: _near_role(slot) for i, slot in free.items() if not usual[i] and (slot.required or not backward)}
    if not backward:
        _read_letters_as_sizes(free, usual, near)
    _tell_new_keys_from_cached(free, usual, near)
    _read_in_context(free, usual, near)

    roles: dict[int, str] = {}
    declared = {i: names[slot.name] for i, slot in enumerate(slots) if slot.name in names and slot.name not in args}
    for found in (declared, usual, near):
        for index, role in found.items():
            fits = role and (found is declared or _suits(slots[index], role, backward))
            if role and fits and not _is_taken(role, roles.values(), alone=found is near):
                roles[index] = role
    for index, slot in enumerate(slots):
        if (index in free or declared.get(index)) and index not in roles and slot.required:
            roles |= {index: role} if (role := _role_of_a_copy(slot, slots, roles)) else {}
    if not backward:
        _place_inputs(slots, roles, [*names, *args], label)
    if "return_lse" in roles.values():  # it is then asked for by the flag
        roles = {i: role for i, role in roles.items() if role != "lse" or slots[i].required or backward}
    for index, slot in free.items():
        if slot.required and index not in roles and (slot.is_flag or not slot.types or "none" in slot.types):
            roles[index] = "unknown_flag" if slot.is_flag else "unknown"
    guessed = {
        i for i, role in roles.items() if i in near or (role == "lse" and not slots[i].required and not backward)
    }
    bound = [Slot(slot.parameter, roles.get(i), slot.constructor, i in guessed) for i, slot in enumerate(slots)]
    return Binding(target, bound, args)


def _slots(target: Target, mentioned: list[str], label: str) -> list[Slot]:
    """Returns the named parameters, and a keyword for each other name that the user gave, if `**kwargs` takes it."""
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


def _usual_role(slot: Slot) -> str | None:
    name = slot.name.lower().strip("_")
    if name == "causal_mask" and not slot.is_flag:
        return "mask"
    role = ROLE_OF_NAME.get(name)
    return _EITHER.get(role or "", role) if "tensor" in slot.types else role


def _near_role(slot: Slot) -> str | None:
    role = near_role(slot.name)
    is_one_number = slot.is_number or ("offset" in slot.name and not slot.name.endswith("s"))
    if role == "list_count" and slot.types - {"none"} == {"tensor"}:
        return "list_lens"
    return _AS_A_NUMBER.get(role or "", role) if is_one_number else role


def _role_of_a_copy(slot: Slot, slots: list[Slot], roles: Mapping[int, str]) -> str | None:
    """Returns the role of lengths or offsets that are passed on the host, beside those on the device or alone."""
    name = copied_name(slot.name)
    original = next((roles.get(index) for index, other in enumerate(slots) if other.name == name), None)
    role = original or ROLE_OF_NAME.get(name) or near_role(name)
    role = _EITHER.get(role or "", role)
    return role if role in INDEX_ROLES and not slot.is_number else None


def _read_letters_as_sizes(slots: Mapping[int, Slot], *tables: dict[int, str | None]) -> None:
    """Beside other sizes, `b` is no bias, and `dk` and `dv` are no gradients."""
    if any(role in ("heads", "kv_heads", "dim") for table in tables for role in table.values()):
        for index, slot in slots.items():
            if slot.name.lower() in _LETTERS and slot.required and "tensor" not in slot.types:
                for table in tables:
                    table[index] = _LETTERS[slot.name.lower()]


def _tell_new_keys_from_cached(slots: Mapping[int, Slot], *tables: dict[int, str | None]) -> None:
    """Of two parameters for the keys, or for the values, the one that is not named as a cache takes the new ones."""
    for role in "kv":
        both = [(table, i) for table in tables for i, found in table.items() if found == role]
        caches = [i for _, i in both if names_a_cache(slots[i].name) and slots[i].required]
        for table, index in both:
            if (caches or _holds_a_joined_cache(slots, tables)) and not names_a_cache(slots[index].name):
                table[index] = f"{role}_new"


def _holds_a_joined_cache(slots: Mapping[int, Slot], tables: tuple[dict[int, str | None], ...]) -> bool:
    return any(role == "kv" and slots[i].required for table in tables for i, role in table.items())


def _read_in_context(slots: Mapping[int, Slot], *tables: dict[int, str | None]) -> None:
    """Settles the names whose meaning depends on the other parameters."""
    present = {role for table in tables for role in table.values()}
    is_paged, is_ragged = bool(present & {"page_table", "kv_indices"}), bool(present.intersection(_RAGGED_ROLES))
    is_csr = "cu_seqlens_k" in present and not is_paged and ("kv_lens" not in present or "last_page_len" in present)
    named_lens = any(role == "kv_lens" and "context" not in slots[i].name for t in tables for i, role in t.items())
    for table in tables:
        for index, role in table.items():
            slot = slots[index]
            if slot.name.lower() == "block_size" and (is_paged or "index_lists" in present):  # else it is a tile's
                table[index] = "page_size" if is_paged else "list_block"
            elif role == "k" and "v" not in present and present & {"v_dim", "latent_dim"}:
                table[index] = "kv"
            elif role in WINDOW_ROLES and "index_lists" in present:  # there it adds keys, and hides none
                table[index] = None
            elif role == "kv_lens" and slot.name in ("lens", "lengths") and "index_lists" in present and not is_paged:
                table[index] = "list_lens"
            elif role in _NEEDS and _NEEDS[role].isdisjoint(present):
                table[index] = None
            elif role == "index_lists" and is_csr and slot.name == "indices":
                table[index] = "kv_indices"
            elif role == "kv_indices" and "cu_seqlens_k" not in present:  # a row for each sequence, then
                table[index] = "page_table"
            elif role == "kv_lens" and "context" in slot.name and named_lens:
                table[index] = "prefix_lens"
            elif role in _EITHER and is_ragged and "kv_lens" not in present and not slot.is_number:
                table[index] = "q_lens" if "q" in re.split(r"[_\W]|(?<=^q)", slot.name.lower()) else "kv_lens"
            elif role == "prefix_lens" and not present & {"kv_lens", "cu_seqlens_k", "k_new"}:
                table[index] = "kv_lens"


def _suits(slot: Slot, role: str, backward: bool) -> bool:
    """Returns whether the parameter's annotation and default agree with the role that its name suggests."""
    entry = ROLES[role]
    if (role in BACKWARD_ROLES and not backward) or (slot.is_flag and entry.kind != "flag"):
        return False
    if slot.required or entry.if_required:
        return slot.required
    if slot.default is None:  # a buffer that may be left out is; so is a size that the function can work out
        return backward or not (role in ("out", "kv") or (entry.kind == "size" and not entry.option))
    return isinstance(slot.default, _DEFAULT_TYPES[entry.kind])


def _is_taken(role: str, taken: Collection[str], *, alone: bool) -> bool:
    """`alone` leaves a function one way to take a window, and one way to take its keys."""
    if role in REPEATABLE_ROLES:
        return False
    rivals = WINDOW_ROLES if role in WINDOW_ROLES else ("k", "kv") if role in ("k", "kv") else ()
    return role in taken or (alone and any(rival in taken for rival in rivals))


def _place_inputs(slots: list[Slot], roles: dict[int, str], mentioned: list[str], label: str) -> None:
    """Inputs with unusual names are the first parameters that have no other role."""
    found = set(roles.values())
    wanted = "" if found & {"qkv", "ckv"} or found >= {"q_nope", "kv"} else "q" if "kv" in found else "qkv"
    free = [i for i, s in enumerate(slots) if i not in roles and s.name not in mentioned and not s.constructor]
    for role in wanted:
        if role not in found:
            if not free or not slots[free[0]].required:
                raise UsageError(
                    f"{label} has no parameter for {role}: it must take q, k and v. Wrap it in a function that does, "
                    f'or say which is which with @attncheck.backend(names={{"NAME": "{role}"}})'
                )
            roles[free.pop(0)] = role
