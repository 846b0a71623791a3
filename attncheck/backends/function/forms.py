"""The layouts and other conventions that probing tries for a first call, the most likely first."""

import re

from attncheck.attention.option import NEVER_OFF
from attncheck.backends import interpreted
from attncheck.backends.function import addressing, documented
from attncheck.backends.function.binding import Binding, Slot
from attncheck.backends.function.conventions import WORDS
from attncheck.backends.function.roles import ADDRESSING_ROLES, ONE_TENSOR, ROLES
from attncheck.backends.function.source import needs_idle_value

Form = tuple[str, str]  # the layouts of q, and of k and v

_FLASH_NAMES = {"softmax_scale", "alibi_slopes", "return_attn_probs", "cu_seqlens_q", "cache_seqlens", "qkv"}
_ARRAY_WORDS = {"jax": r"\b(jax|jnp)\.", "numpy": r"\b(ndarray|numpy\.|np\.)"}


def likely_layout(binding: Binding) -> str:
    usual = ["bshd", "bhsd"] if any(slot.name in _FLASH_NAMES for slot in binding.slots) else ["bhsd", "bshd"]
    return documented.layout_in_source(binding) or _led_by(documented.layout_of(binding, "q"), usual)[0]


def _led_by(first: str, values: list[str]) -> list[str]:
    return sorted(values, key=lambda value: value != first)


def _pools(binding: Binding) -> list[str]:
    """Returns the layouts of a pool of pages. A wrong one can send a kernel out of bounds, so the order matters."""
    if "ckv" in binding:  # its one head has no axis
        return ["bs(hd)", "bshd", "(bs)hd", "(bs)(hd)"]
    role = binding.first("k", "kv")
    name, rank = binding[role].name, documented.indexed_rank(binding, role)
    table = binding[binding.first("page_table", "kv_indices", "index_lists")].name.lower()
    if rank > 4 or (rank < 4 and "cache_dtype" in binding and "k_new" in binding):
        return ["bhds", "bshd", "bhsd", "(bs)hd"]
    lists_tokens = re.search("token|slot", table) and "page_size" not in binding
    if rank < 4 and (lists_tokens or ("kv_indices" in binding and "buffer" in name.lower())):
        return ["(bs)hd", "bshd", "bhsd"]
    return ["bshd", "bhsd", "(bs)hd", "bhds"]


def forms(binding: Binding, storage: str) -> list[list[Form]]:
    """Returns the forms by the rank of q.

    A function of dense tensors that answers in one rank is never tried in the next: a mistake in an axis number could
    vanish there.
    """
    likely = likely_layout(binding)
    four = [likely, "bshd" if likely == "bhsd" else "bhsd"]
    options = addressing.stored_options(binding, storage)
    if "paged" in options:
        has_rows = "packed_q" in options or binding.first("q_lens", "index_lists", "ckv", "q_nope")
        decodes = "decod" in getattr(binding.target.function, "__name__", "")
        is_flat = has_rows or decodes or ("q" in binding and 0 < documented.indexed_rank(binding, "q") < 4)
        queries = [["(bs)hd"], four] if is_flat else [four, ["(bs)hd"]]
        pools = _led_by(documented.layout_of(binding, binding.first("k", "kv")), _pools(binding))
        if "kv" in binding and binding.first("index_lists", "latent_dim", "v_dim", "q_nope"):
            # Its one head may have no axis. Pages of one would pass for token slots, so such pages are tried first.
            pools.insert(len(pools) if "index_lists" in binding else 1, "bs(hd)")
            pools.append("(bs)(hd)")
        return [[(q, kv) for kv in pools for q in rank] for rank in queries]
    if "packed_k" in options:
        packed = [("(bs)hd", "(bs)hd"), ("h(bs)d", "h(bs)d"), ("(bs)hd", "h(bs)d")]
        return [packed, [(layout, layout) for layout in four]] if storage == "packed" else [packed]
    if documented.has_headless_kv(binding):
        return [[(q, "bs(hd)") for q in four]]
    if "ckv" in binding:
        return [[(q, kv) for q in rank for kv in ("bs(hd)", *four)] for rank in (four, ["(bs)hd"])]
    ranks = [[*four, "sbhd"], ["(bh)sd", "(bs)hd"], ["bskgd", "bkgsd"], ["(bhs)d"]]
    if "heads" in binding:
        ranks.insert(1, ["bs(hd)", "sb(hd)"])
    *same, unbatched = [[(layout, layout) for layout in rank] for rank in ranks]
    decode = [("(bs)hd", kv) for kv in four]
    grouped_q = [("bskgd", "bshd"), ("bkgsd", "bhsd")]
    return [decode] if "packed_q" in options else [*same, grouped_q, decode, unbatched]


def _idle_values(slot: Slot) -> list[str]:
    """Returns the ways to switch the parameter off, those first that its annotation and default allow."""
    values, types = list(ROLES[slot.role or ""].idle), slot.types
    if slot.role and slot.role.endswith("descale") and "descale" not in slot.name and not types:
        return [ONE_TENSOR, "1.0", "None"]
    if slot.role and "window" in slot.role and isinstance(slot.default, int) and slot.default > 0:
        return values[::-1]  # it always has a window, and only a wide one is as good as none

    def is_unlikely(value: str) -> bool:
        if value == "None" or value == NEVER_OFF:
            return value == NEVER_OFF or (bool(types) and "none" not in types)
        kind = "tensor" if "q." in value else "tuple" if value.startswith("(") else "number"
        return (slot.is_number and kind != "number") or (types - {"none"} == {"tensor"} and kind != "tensor")

    return sorted(values, key=is_unlikely)


def choices(binding: Binding, storage: str) -> dict[str, list[str]]:
    """Returns the values to try for each convention on which a first call depends, beside the layouts."""
    found = {f"idle_{s.role}": _idle_values(s) for s in binding.slots if needs_idle_value(s)}
    if "idle_k_descale" in found:  # V's goes with K's
        found.pop("idle_v_descale", None)
    if binding.requires("mask"):
        found["mask_shape"] = ["broadcast", "bk", "qk", "bqk", "hqk"]
    indices = [slot for slot in binding.slots if slot.role in ADDRESSING_ROLES]
    paged = "paged" in storage
    if binding.requires("k_new") and binding.first("kv_lens", "kv_indices"):
        is_prefix = "kv_lens" not in binding or re.search("cache|context", binding["kv_lens"].name)
        found["listed_keys"] = ["prefix", "all"] if is_prefix else ["all", "prefix"]
    if "starts" in binding:
        found["starts"] = ["with_end", "batch"] if "k_new" in binding else ["batch", "with_end"]
    if (indices and storage != "dense") or any(slot.required for slot in indices):
        found["index_dtype"] = list(WORDS["index_dtype"])
    if "q_offset" in binding:
        found["q_offset"] = ["tensor", "number"] if "tensor" in binding["q_offset"].types else ["number", "tensor"]
    if "kv" in binding:
        found["kv_join"] = (
            ["second", "first", "channels", "tokens", "pair", "heads", "shared"] if paged else list(WORDS["kv_join"])
        )
        found["kv_join"] = _led_by(documented.kv_join(binding), found["kv_join"])
        if binding.first("v_dim", "latent_dim", "q_nope"):
            found["kv_join"].sort(key=lambda word: word != "shared")
        elif documented.has_headless_kv(binding):
            found |= {"kv_join": ["shared"], "latent_sizes": ["whole", "deepseek"]}
        elif binding.requires("index_lists") and not documented.kv_join(binding):  # sparse kernels are mostly latent
            found |= {"kv_join": _led_by("shared", found["kv_join"]), "latent_sizes": ["deepseek", "whole"]}
    if "index_lists" in binding:
        is_blocks = "list_block" in binding or documented.lists_blocks(binding)
        units = ["keys"] if not paged else ["pages", "keys"] if is_blocks else ["slots", "keys", "pages"]
        found["list_unit"] = units if binding.requires("index_lists") else ["none", *units]
        usual = sorted(WORDS["list_layout"], key=lambda layout: ("(bs)" in layout) != paged)
        usual = _led_by("bsd", usual) if documented.has_headless_kv(binding) else usual
        found["list_layout"] = _led_by(documented.layout_of(binding, "index_lists"), usual)
    if paged:
        found["k_words"] = ["yes", "no"]
    text = f"{binding.target.source} {' '.join(str(slot.parameter.annotation) for slot in binding.slots)}"
    arrays = [name for name, words in _ARRAY_WORDS.items() if re.search(words, text)]
    is_jitted = type(binding.target.function).__module__.startswith("jax")
    first = ["jax"] if is_jitted else [] if re.search(r"torch|Tensor", text) else arrays
    found["arrays"] = list(dict.fromkeys([*first, "torch", *arrays, "numpy"]))
    if interpreted.enabled():
        found["as_cuda"] = list(WORDS["as_cuda"])
    return found
