"""How a function is told where each sequence lies: the storages that it can take, and source for their metadata."""

from attncheck.attention import layouts
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import Conventions
from attncheck.backends.function.documented import has_headless_kv

_SHARED_OFFSETS = ("cu_seqlens", "starts", "packed_lens")  # of queries and keys alike
_Q_OFFSETS = ("cu_seqlens_q", *_SHARED_OFFSETS)
_TABLES = ("page_table", "kv_indices")
_KEY_LENGTHS = ("kv_lens", "cu_seqlens_k", "prefix_lens")
_INT32 = "dtype=torch.int32, device=q.device"


def _key_offsets(binding: Binding) -> tuple[str, ...]:
    """Returns the roles that can say where packed keys start. Beside a cache, one set of offsets is the queries'."""
    has_cache = binding.requires(*_TABLES) or (binding.requires("prefix_lens") and not binding.requires("k_new"))
    return ("cu_seqlens_k",) if has_cache else ("cu_seqlens_k", *_SHARED_OFFSETS)


def storages(binding: Binding) -> list[str]:
    """Dense tensors can be described to a function that takes only packed or padded ones, but not as pages."""
    packs_queries = binding.first(*_Q_OFFSETS, "q_lens") or ("prefix_lens" in binding and "kv_lens" in binding)
    packs_keys = binding.first(*_key_offsets(binding)) or (binding.requires("kv_lens") and "prefix_lens" not in binding)
    unpaged, paged = not binding.requires(*_TABLES), binding.first(*_TABLES) and binding.first(*_KEY_LENGTHS)
    padded = unpaged and "kv_lens" in binding and not binding.requires(*_key_offsets(binding))
    # Lists of slots say by themselves where the keys are.
    pooled = binding.requires("index_lists") and not (binding.requires(*_KEY_LENGTHS) or has_headless_kv(binding))
    possible = {
        "dense": unpaged,
        "padded": padded,
        "indexed": padded and "req_index" in binding,
        "left_padded": padded and "leftpad" in binding,
        "packed": unpaged
        and packs_keys
        and (packs_queries or "cu_seqlens_k" in binding)
        and not binding.requires("k_new"),
        "paged": paged or pooled,
        "packed_paged": (paged and packs_queries) or pooled,
    }
    found = [storage for storage, can in possible.items() if can]
    is_likely_a_pool = pooled and ("v" not in binding or "slot" in binding["index_lists"].name)
    return sorted(found, key=lambda storage: "paged" not in storage) if is_likely_a_pool else found


def stored_options(binding: Binding, storage: str) -> list[str]:
    """Returns the metadata that goes with a storage: what it has of its own, and what the function insists on."""
    paged = "paged" in storage
    packed_k = storage == "packed" or binding.requires(*_key_offsets(binding))
    packed_k |= paged and ("kv_indices" in binding or binding.first("kv_lens", "cu_seqlens_k") == "cu_seqlens_k")
    packs_queries = binding.first(*_Q_OFFSETS) and (packed_k or binding.requires(*_Q_OFFSETS))
    used = {
        "packed_q": packs_queries or ("packed" in storage and binding.first(*_Q_OFFSETS, "q_lens", "prefix_lens")),
        "packed_k": packed_k,
        "kv_lens": storage not in ("dense", "packed") or binding.requires("kv_lens") or "starts" in binding,
        "paged": paged,
        "requests": storage == "indexed" or binding.requires("req_index"),
        "left_padded": storage == "left_padded",
        "ragged": storage != "dense" or packed_k,
    }
    return [name for name, is_used in used.items() if is_used]


def has_one_set_of_offsets(binding: Binding, storage: str) -> bool:
    """Returns whether packed queries and keys share their offsets."""
    options = stored_options(binding, storage)
    return "packed_k" in options and "paged" not in options and binding.first(*_key_offsets(binding)) in _Q_OFFSETS


def only_decodes(binding: Binding, conventions: Conventions, storage: str) -> bool:
    """Returns whether q has one row for each sequence."""
    if conventions["offsets_of"] == "keys":
        return True
    q, kv = (layouts.groups(conventions.layout(tensor, storage)) for tensor in ("q", "kv"))
    options = stored_options(binding, storage)
    if "packed_q" in options or "q_lens" in binding or conventions["list_unit"] == "slots":
        return False
    if "paged" in options or "packed_k" in options:
        return "bs" in q or storage == "packed"
    return "bs" in q and "bs" not in kv


def takes_slots(binding: Binding, conventions: Conventions, storage: str) -> bool:
    """Returns whether its table lists single tokens, since nothing tells it the size of a page or of the last one."""
    if "paged" not in storage:
        return False
    if "kv_indices" in binding and not binding.first("last_page_len", "kv_lens", "page_table"):
        return True
    is_flat = "bs" in layouts.groups(conventions.layout("kv", storage))
    return is_flat and "page_size" not in binding and conventions["list_unit"] != "slots"


def needs_prefix(binding: Binding) -> bool:
    """Returns whether the queries must be the last tokens of their sequence, after a prefix that may be empty."""
    return binding.requires("k_new", "prefix_lens")


def definitions(binding: Binding, conventions: Conventions, storage: str, *, append: bool) -> dict[str, str]:
    """Returns source for each variable that describes the sequences, in an order in which they can be computed.

    None of it waits for the device, so that a call can be captured in a CUDA graph.
    """
    found, prefix_only = {}, conventions["listed_keys"] == "prefix" or append
    if "packed" not in storage:
        found["cu_seqlens_q"] = f"torch.arange(batch + 1, {_INT32}) * q_len"
    if storage in ("dense", "packed"):
        found["kv_lens"] = "cu_seqlens_k.diff()" if storage == "packed" else f"torch.full((batch,), kv_len, {_INT32})"
    found["q_lens"] = "cu_seqlens_q.diff()"
    found["listed_keys"] = "kv_lens - q_lens" if prefix_only else "kv_lens"
    found["listed_keys"] += " + kv_leftpad" if storage == "left_padded" else ""

    counts = "listed_keys"
    if "paged" in storage and "kv_indices" in binding:  # offsets into the list of pages
        counts = "((listed_keys + kv_len - 1) // kv_len)"
        pages = f"page_table[b, : -(-{'(m - n)' if prefix_only else 'm'} // kv_len)]"
        # One spare entry stays behind the list, so that an empty one has memory too.
        found["kv_indices"] = f"torch.cat([*({pages} for b, (n, m) in enumerate(lengths)), page_table[0, :1]])[:-1]"
    offsets = f"torch.nn.functional.pad({counts}.cumsum(0), (1, 0)).int()"
    found["key_offsets"] = "cu_seqlens_k" if storage == "packed" else offsets
    found["cu_seqlens"] = "key_offsets" if has_one_set_of_offsets(binding, storage) else "cu_seqlens_q"

    found["table"], found["requests"] = "page_table", f"torch.arange(len(lengths), {_INT32})"
    if storage == "indexed":
        found["requests"] = "kv_rows"
    if (
        binding.requires("req_index") and "paged" in storage
    ):  # in another order than the batch's, with unused rows between
        found["requests"] = f"torch.arange(2 * len(lengths) - 1, 0, -2, {_INT32})"
        found["table"] = "torch.stack((page_table.roll(1, 0), page_table), 1).flip(0).flatten(0, 1)"

    for x in "kv":
        if append:
            found |= {f"{x}_new": f"{x}_new[None]"} if "packed" in storage else {}
            continue
        keys = f"{x}[page_table[b].long()].flatten(0, 1)" if "paged" in storage else f"{x}[b]"
        rows = f"[{keys}[m - n : m] for b, (n, m) in enumerate(lengths)]"
        found[f"{x}_new"] = f"torch.cat({rows})[None]" if "packed" in storage else f"torch.stack({rows})"
    return found
