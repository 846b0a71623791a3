"""Says which cases a function's parameters and conventions can express."""

from collections.abc import Collection, Mapping

from attncheck.attention import layouts
from attncheck.attention.option import NEVER_OFF
from attncheck.attention.options import OPTIONS, options_in
from attncheck.backends.function import addressing, departures, serving
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import Conventions, form_of
from attncheck.backends.function.declaration import Declaration
from attncheck.backends.function.roles import MATRIX_ROLES, PLAIN_OPTIONS, ROLES, WINDOW_ROLES
from attncheck.cases import Case, Selector
from attncheck.cases.axes import DEFAULTS
from attncheck.cases.features import features_of
from attncheck.cases.lengths import sequence_lengths
from attncheck.cases.readers import write_value
from attncheck.inputs import Call

# The masks and biases that are constant along the axes which a shape lacks.
_FITS_SHAPE = {
    "bqk": {"mask": "padding|leading|rows|prefix|documents", "bias": "b1qk|11qk|b11k"},
    "qk": {"mask": "leading|prefix", "bias": "11qk"},
    "hqk": {"mask": "leading|prefix|dilated", "bias": "1hqk|11qk|1h1k"},
    "bk": {"mask": "padding", "bias": "b11k"},
}


def options_of(call: Call) -> tuple[str, ...]:
    """Returns the options that a call uses, from its values: a check may derive a call that differs from its case."""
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
        "append": call.k_new is not None,
        "rope": call.rotary_cos is not None,
    }
    return tuple([name for name, is_used in used.items() if is_used])


def options_of_case(case: Case, *, lse: bool, gradients: bool) -> list[str]:
    """Returns what `options_of` gives for the case's own call."""
    modes = {"fp8": case.fp8, "deterministic": case.deterministic, "training": case.dropout or gradients, "lse": lse}
    return [*features_of(case), *(name for name, is_used in modes.items() if is_used)]


def carrier(binding: Binding, conventions: Conventions, option: str) -> str:
    """Returns the role through which a case's "mask" or "bias" is passed, or ""."""
    roles = [role for role in MATRIX_ROLES if role in binding and conventions[role] != "none"]
    if option == "bias":
        return next((r for r in ("bias", "mask") if r in roles and conventions[r] in ("additive", "both")), "")
    return next((role for role in ("mask", "padding_mask", "bias") if role in roles), "")


def has_descales(binding: Binding, conventions: Conventions) -> bool:
    takes_q = "q_descale" in binding or conventions["fp8"] != "all"
    return takes_q and "k_descale" in binding and "v_descale" in binding and conventions["fp8"] != "none"


def decodes(binding: Binding, conventions: Conventions) -> bool:
    """Returns whether it takes one query for each sequence, in every storage that it can be called with."""
    refused = conventions["refused"].split()
    storages = [s for s in addressing.storages(binding) if form_of(s) not in refused]
    return all(addressing.only_decodes(binding, conventions, storage) for storage in storages)


def features(binding: Binding, conventions: Conventions) -> list[str]:
    mask, bias = (carrier(binding, conventions, option) for option in ("mask", "bias"))
    is_last = decodes(binding, conventions) and "causal" not in binding  # its query sees every key, causal or not
    alignment = "bottom_right" if is_last else conventions["causal"]
    has = {
        "causal": "causal" in binding or conventions["always_causal"] == "yes" or is_last,
        **{side: alignment == side or "q_offset" in binding for side in ("top_left", "bottom_right")},
        "window": binding.first(*WINDOW_ROLES, "window_right") and conventions["window"] != "none",
        "dropout": "dropout" in binding and conventions["dropout"] != "none",
        "mask": mask,
        "bias": bias,
        # A hand-written backward owes no gradient to what it calls a mask.
        "bias_grad": conventions["backward"] == "autograd" or (bias, conventions["backward"]) == ("bias", "custom"),
        "descale": has_descales(binding, conventions),
        **{role: role in binding for role in (*PLAIN_OPTIONS, "splits")},
        "scale": "scale" in binding or departures.prescales(conventions),
        **serving.features(binding, conventions),
    }
    for role in conventions["unconfirmed"].split():
        has[ROLES[role].option or role] = False
    if "q_offset" in conventions["unconfirmed"]:
        has |= {"top_left": True, "bottom_right": False}
    return ["gqa", "v_dim", "empty", *addressing.storages(binding), *(name for name, present in has.items() if present)]


def limits(binding: Binding, conventions: Conventions, declaration: Declaration) -> dict[str, str]:
    """Returns a map from selector to reason. The declared `assume` is not among them."""
    found = {"layout=3d|5d": "takes tensors in its own layout"}
    if declaration.dims:
        dims = "|".join(map(str, declaration.dims))
        found[f"dim!={dims}; v_dim!={dims}"] = f"declared for dim {dims.replace('|', ', ')}"
    if conventions["always_causal"] == "yes":
        found["causal=none"] = "is always causal"
    if conventions["sizes"]:
        found[conventions["sizes"].replace("=", "!=").replace(",", ";")] = f"asserts {conventions['sizes']}"
    if conventions["arrays"] == "numpy":
        found["dtype=bf16"] = "numpy has no bfloat16"
    if conventions["k_words"] == "yes":
        uneven = "dim%4!=0; dim%8!=0,dtype!=fp32; dim%16!=0,dtype!=fp32|fp16|bf16"
        found[uneven] = "K's channels must fill words of 16 bytes"
    if conventions["sink_dtype"] == "input":
        found["sinks=true,dtype!=fp32"] = "takes sinks only in the dtype of its inputs, and attncheck's are float32"
    if conventions["alibi_shape"] == "head":
        found["alibi=batch"] = "takes one slope for each head"
    if "qkv" in binding or ("kv" in binding and conventions["kv_join"] not in ("pair", "shared")):
        found["dim!=v_dim" + "; square=false; group>1" * ("qkv" in binding)] = "takes its inputs in one tensor"
    if "q_len" in binding and binding["q_len"].name.lower() in ("seq_len", "seqlen") and "kv_len" not in binding:
        found["q_len!=kv_len"] = "has one length for queries and keys"
    if "heads" in binding and "(hd)" in conventions["layout"] and "kv_heads" not in binding:
        found["group>1"] = "has one number of heads"
    if "module" in binding:
        found["causal!=none,mask!=none; causal!=none,bias!=none"] = "transformers puts causality into the mask"
        found["causal!=none,q_len=1,kv_len>1"] = "transformers takes a single query for a decode step"
    if conventions["descale_shape"] == "tensor" or conventions["fp8"] in ("cache", "folded"):
        found["descale=head"] = "takes one descale for each tensor"
    for role in PLAIN_OPTIONS:
        if role in binding and conventions[f"idle_{role}"] == NEVER_OFF:
            found[f"{role}={write_value(DEFAULTS[role])}"] = f"always applies {binding[role].name}"
    return (
        found
        | serving.limits(binding, conventions)
        | departures.limits(conventions)
        | _window_limits(binding, conventions)
        | _matrix_limits(binding, conventions)
    )


def _window_limits(binding: Binding, conventions: Conventions) -> dict[str, str]:
    role = binding.first(*WINDOW_ROLES)
    if not role:
        return {"window_left>=0": "has no left window"}
    sides = role == "window_left" and "window_right" in binding
    found = {}
    is_idle = binding[role].default == 0 or conventions[f"idle_{role}"] == "0"
    if conventions["window_zero"] == "off" or (is_idle and (sides or conventions["window"] == "left")):
        found["window_left=0" + ("; window_right=0,causal=none" if sides else "")] = "takes a window of 0 for none"
    if sides or conventions["window"].startswith("pair"):
        return found
    if decodes(binding, conventions):
        return found | {"window!=none,window_left<0": "its window is one number"}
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


def misfit(binding: Binding, conventions: Conventions, case: Case) -> str:
    """Returns why the function's layouts and metadata have no room for the case, or ""."""
    q, kv = (layouts.groups(conventions.layout(tensor, case.storage)) for tensor in ("q", "kv"))
    options = addressing.stored_options(binding, case.storage)
    if form_of(case.storage) in conventions["refused"].split():
        return f"could not be called with {case.storage} tensors when it was probed"
    if "bhs" in q and case.batch * case.heads != 1:
        return "takes one head of one sequence"
    if "bh" in q and case.group > 1:
        return "the 3-D form has no grouped heads"
    if case.paged and "hd" in kv and case.kv_heads > 1:
        return "its cache has no axis for the heads"
    if "bs" in kv and not {"packed_k", "paged"} & set(options) and case.batch != 1:
        return "takes one sequence"
    if case.page_size != 1 and addressing.takes_slots(binding, conventions, case.storage):
        return "takes token slots, which are pages of one"
    if conventions["padded_end"] == "mask" and case.mask != "none" and case.has_diagonal:
        return "its padding mask moves the diagonal"
    has_mask = case.mask != "none" or (binding.requires("mask") and case.q_len != case.kv_len)
    if conventions["padded_queries"] == "hidden" and has_mask:
        return "its padding mask hides queries too"
    if case.empty and "packed_q" in options:
        return "packed tensors are not empty"
    if addressing.only_decodes(binding, conventions, case.storage):
        if any(queries != 1 for queries, _ in sequence_lengths(case)) or case.q_len != 1:
            return "takes one query for each sequence"
    elif not case.square and addressing.has_one_set_of_offsets(binding, case.storage):
        return "has one set of offsets for queries and keys"
    has_drafts = case.tree != "none" and "tree" not in binding
    ends_with_queries = (
        addressing.needs_prefix(binding) or has_drafts or ("q_offset" in binding and case.causal != "top_left")
    )
    if ends_with_queries and any(queries > keys for queries, keys in sequence_lengths(case)):
        return "its queries are the last tokens of their sequence"
    return ""


def declined(binding: Binding, conventions: Conventions, limited: Mapping[str, str], case: Case) -> str:
    """Returns the reason from `limits` or `misfit`, or ""."""
    reasons = (reason for selector, reason in limited.items() if Selector(selector).matches(case))
    return next(reasons, "") or misfit(binding, conventions, case)


def takes(
    binding: Binding, conventions: Conventions, features: Collection[str], limited: Mapping[str, str], case: Case
) -> bool:
    return set(features_of(case)) <= set(features) and not declined(binding, conventions, limited, case)
