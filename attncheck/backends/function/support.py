"""Which cases a function's parameters and conventions can express."""

from collections.abc import Mapping

from attncheck.attention import layouts
from attncheck.attention.option import NEVER_OFF
from attncheck.attention.options import OPTIONS, options_in
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import Conventions
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.roles import DESCALE_ROLES, MATRIX_ROLES, PLAIN_OPTIONS
from attncheck.cases import Case, Selector
from attncheck.cases.axes import DEFAULTS
from attncheck.cases.features import features_of
from attncheck.cases.readers import write_value
from attncheck.inputs import Call

_Q_OFFSETS = ("cu_seqlens_q", "cu_seqlens")
_K_OFFSETS = ("cu_seqlens_k", "cu_seqlens")
WINDOW_ROLES = ("window", "sliding_window", "window_left")
# The masks and biases that are constant along the axes which a shape lacks.
_FITS_SHAPE = {
    "bqk": {"mask": "padding|leading|rows|prefix|documents", "bias": "b1qk|11qk|b11k"},
    "qk": {"mask": "leading|prefix", "bias": "11qk"},
    "hqk": {"mask": "leading|prefix|dilated", "bias": "1hqk|11qk|1h1k"},
    "bk": {"mask": "padding", "bias": "b11k"},
}


def options_of(call: Call) -> tuple[str, ...]:
    """The options that a call uses, read from its values: checks derive calls that their case does not describe."""
    used = {
        **{option.name: True for option in options_in({name: getattr(call, name) for name in OPTIONS})},
        "scale": call.scale is not None,
        "dropout": call.dropout > 0,
        "mask": call.mask is not None,
        "descale": call.q_descale is not None,
        "gqa": call.q.shape[-2] != call.k.shape[-2],
        "fp8": call.case.fp8,
        "splits": call.case.splits > 0,
        "deterministic": call.case.deterministic,
        "training": call.dropout > 0 or call.do is not None,
        "lse": call.return_lse,
    }
    return tuple([name for name, is_used in used.items() if is_used])


def options_of_case(case: Case, *, lse: bool, gradients: bool) -> list[str]:
    """What `options_of` gives for the case's own call."""
    modes = {"fp8": case.fp8, "deterministic": case.deterministic, "training": case.dropout or gradients, "lse": lse}
    return [*features_of(case), *(name for name, is_used in modes.items() if is_used)]


def storages(binding: Binding) -> list[str]:
    """Dense tensors can be described to a function that takes only packed or padded ones, but not as pages."""
    q_offsets, k_offsets = binding.first(*_Q_OFFSETS), binding.first(*_K_OFFSETS)
    unpaged = not binding.requires("page_table")
    possible = {
        "dense": unpaged,
        "padded": unpaged and "kv_lens" in binding and not binding.requires(*_K_OFFSETS),
        "packed": unpaged and q_offsets and k_offsets,
        "paged": "page_table" in binding and binding.first("kv_lens", "cu_seqlens_k"),
        "packed_paged": "page_table" in binding and q_offsets and binding.first("kv_lens", "cu_seqlens_k"),
    }
    return [storage for storage, can in possible.items() if can]


def stored_options(binding: Binding, storage: str) -> list[str]:
    """The metadata that goes with a storage: what it has of its own, and what the function insists on."""
    paged = "paged" in storage
    packed_k = storage == "packed" or binding.requires(*_K_OFFSETS) or (paged and "kv_lens" not in binding)
    used = {
        "packed_q": "packed" in storage or packed_k or binding.requires(*_Q_OFFSETS),
        "packed_k": packed_k,
        "kv_lens": storage not in ("dense", "packed") or binding.requires("kv_lens"),
        "paged": paged,
        "ragged": storage != "dense" or packed_k,
    }
    return [name for name, is_used in used.items() if is_used]


def carrier(binding: Binding, conventions: Conventions, option: str) -> str:
    """The role through which a case's "mask" or "bias" is passed, or ""."""
    roles = [role for role in MATRIX_ROLES if role in binding and conventions[role] != "none"]
    if option == "bias":
        return next((r for r in ("bias", "mask") if r in roles and conventions[r] in ("additive", "both")), "")
    return next((role for role in ("mask", "padding_mask", "bias") if role in roles), "")


def has_descales(binding: Binding) -> bool:
    return all(role in binding for role in DESCALE_ROLES)


def features(binding: Binding, conventions: Conventions) -> list[str]:
    mask, bias = (carrier(binding, conventions, option) for option in ("mask", "bias"))
    alignment = conventions["causal"]
    has = {
        "causal": "causal" in binding or conventions["always_causal"] == "yes",
        alignment: alignment != "square",
        "window": binding.first(*WINDOW_ROLES, "window_right") and conventions["window"] != "none",
        "dropout": "dropout" in binding and conventions["dropout"] != "none",
        "mask": mask,
        "bias": bias,
        # A hand-written backward owes no gradient to what it calls a mask.
        "bias_grad": conventions["backward"] == "autograd" or (bias, conventions["backward"]) == ("bias", "custom"),
        "descale": has_descales(binding),
        **{role: role in binding for role in ("scale", *PLAIN_OPTIONS, "splits")},
    }
    return ["gqa", "v_dim", "empty", *storages(binding), *(name for name, present in has.items() if present)]


def limits(binding: Binding, conventions: Conventions, declaration: Declaration) -> dict[str, str]:
    """Selector to reason. The declared `assume` is the opposite of a limit, and is not among them."""
    found = {"layout=3d|5d": "takes tensors in its own layout"}
    if declaration.dims:
        dims = "|".join(map(str, declaration.dims))
        found[f"dim!={dims}; v_dim!={dims}"] = f"declared for dim {dims.replace('|', ', ')}"
    if conventions["always_causal"] == "yes":
        found["causal=none"] = "is always causal"
    if "cu_seqlens" in binding:
        packed = "" if binding.requires("cu_seqlens") else "storage=packed,"
        found[f"{packed}square=false"] = "has one cu_seqlens for queries and keys"
    if "qkv" in binding or "kv" in binding:
        found["dim!=v_dim" + "; square=false; group>1" * ("qkv" in binding)] = "takes its inputs in one tensor"
    if "q_len" in binding and binding["q_len"].name.lower() in ("seq_len", "seqlen") and "kv_len" not in binding:
        found["q_len!=kv_len"] = "has one length for queries and keys"
    if "heads" in binding and "(hd)" in conventions["layout"] and "kv_heads" not in binding:
        found["group>1"] = "has one number of heads"
    if "module" in binding:
        found["causal!=none,mask!=none; causal!=none,bias!=none"] = "transformers puts causality into the mask"
        found["causal!=none,q_len=1,kv_len>1"] = "transformers takes a single query for a decode step"
    if conventions["descale_shape"] == "tensor":
        found["descale=head"] = "takes one descale for each tensor"
    for role in PLAIN_OPTIONS:
        if role in binding and conventions[f"idle_{role}"] == NEVER_OFF:
            found[f"{role}={write_value(DEFAULTS[role])}"] = f"always applies {binding[role].name}"
    return found | _window_limits(binding, conventions) | _matrix_limits(binding, conventions)


def _window_limits(binding: Binding, conventions: Conventions) -> dict[str, str]:
    role = binding.first(*WINDOW_ROLES)
    if not role:
        return {"window_left>=0": "has no left window"}
    sides = role == "window_left" and "window_right" in binding
    found = {}
    if (sides or conventions["window"] == "left") and (
        binding[role].default == 0 or conventions[f"idle_{role}"] == "0"
    ):
        found["window_left=0"] = "takes a window of 0 for none"
    if sides or conventions["window"].startswith("pair"):
        return found
    other = {
        "causal": "causal=none",
        "diagonal": "causal=none,window_right!=0",
        "symmetric": "causal=none,window_right!=window_left",
        "open": "causal=none,window_right>=0",
    }[conventions["window_reach"]]
    return found | {f"window!=none,window_left<0; window!=none,{other}": "its window is one number"}


def _matrix_limits(binding: Binding, conventions: Conventions) -> dict[str, str]:
    found = {}
    for option in ("mask", "bias"):
        if role := carrier(binding, conventions, option):
            shape, name = conventions[f"{role}_shape"], binding[role].name
            if shape in _FITS_SHAPE:
                found[f"{option}!=none|{_FITS_SHAPE[shape][option]}"] = f"{name} has the axes {shape}"
            if option == "mask" and conventions[f"idle_{role}"] == NEVER_OFF:
                found["mask=none,bias=none" if conventions[role] in ("additive", "both") else "mask=none"] = (
                    f"needs {name}"
                )
    return found


def only_decodes(binding: Binding, conventions: Conventions, storage: str) -> bool:
    """Whether q has one row for each sequence."""
    q, kv = (layouts.groups(conventions.layout(tensor, storage)) for tensor in ("q", "kv"))
    return "bs" in q and "bs" not in kv and "packed_q" not in stored_options(binding, storage)


def misfit(binding: Binding, conventions: Conventions, case: Case) -> str:
    """Why the layouts have no room for the case, or "". Joined axes need offsets to be told apart again."""
    q, kv = (layouts.groups(conventions.layout(tensor, case.storage)) for tensor in ("q", "kv"))
    options = stored_options(binding, case.storage)
    if case.storage.replace("padded", "dense") in conventions["refused"].split():
        return f"could not be called with {case.storage} tensors when it was probed"
    if "bhs" in q and case.batch * case.heads != 1:
        return "takes one head of one sequence"
    if "bh" in q and case.group > 1:
        return "the 3-D form has no grouped heads"
    if "bs" in kv and "packed_k" not in options and case.batch != 1:
        return "takes one sequence"
    if case.q_len != 1 and only_decodes(binding, conventions, case.storage):
        return "takes one query for each sequence"
    if case.empty and "packed_q" in options:
        return "packed tensors are not empty"
    return ""


def declined(binding: Binding, conventions: Conventions, limited: Mapping[str, str], case: Case) -> str:
    """The reason from `limits` or `misfit`, or ""."""
    reasons = (reason for selector, reason in limited.items() if Selector(selector).matches(case))
    return next(reasons, "") or misfit(binding, conventions, case)
