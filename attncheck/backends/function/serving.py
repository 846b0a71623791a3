"""How a function takes the features of serving: shared K and V, index lists, trees and append."""

from typing import Any

from attncheck.attention import layouts
from attncheck.backends.function.binding import Binding
from attncheck.backends.function.conventions import Conventions

# Kernels for latent attention are written for DeepSeek's sizes, and few check them.
_LATENT = {"dim": 576, "v_dim": 512, "kv_heads": 1}
NOPE_DIM = 128  # of a head before its up-projection is absorbed into the latent channels
_PROBE_BLOCK, _PROBE_TOPK = 32, 32
_OWNERS = "torch.cat([page_table.new_full((n,), b) for b, (n, m) in enumerate(lengths)])"
_UP_TO_THE_LAST_ENTRY = "(arranged_lists >= 0) * torch.arange(1, index_lists.shape[-1] + 1, device=q.device)"
_FLAT_TREE = (
    "torch.cat([torch.nn.functional.pad(tree[b, :n, :n], (m - n, 0), value=True).flatten() "
    "for b, (n, m) in enumerate(lengths)])"
)


def always_shares_kv(binding: Binding, conventions: Conventions) -> bool:
    is_latent = bool(binding.first("ckv", "q_nope")) or binding.requires("latent_dim")
    return is_latent or ("kv" in binding and conventions["kv_join"] == "shared")


def takes_lists(binding: Binding, conventions: Conventions) -> bool:
    return "index_lists" in binding and conventions["list_unit"] != "none"


def first_axes(binding: Binding, conventions: Conventions, axes: dict[str, Any]) -> dict[str, Any]:
    """Returns the changes that a first call needs, for the features that the function cannot do without."""
    changes: dict[str, Any] = {}
    few_queries = {"q_len": min(axes["q_len"], 8)}  # such kernels have a program for each
    if always_shares_kv(binding, conventions):
        sizes = {"kv_heads": 1} if conventions["latent_sizes"] == "whole" else _LATENT
        changes |= sizes | {"shared_kv": True, "heads": 16} | few_queries
    if takes_lists(binding, conventions):
        changes |= {"index_lists": "shared", "topk": _PROBE_TOPK}
        if conventions["list_unit"] == "pages":
            changes |= {"page_size": 128, "list_block": 128, "topk": 2}
        elif "list_block" in binding:
            changes |= {"list_block": _PROBE_BLOCK, "topk": 2}
        else:
            changes |= few_queries
    return changes


def features(binding: Binding, conventions: Conventions) -> dict[str, bool]:
    lists = takes_lists(binding, conventions)
    appends = "k_new" in binding and not binding.requires("k_new") and "kv_lens" in binding
    return {
        "shared_kv": always_shares_kv(binding, conventions) or bool(binding.first("mla_flag", "qv")),
        "index_lists": lists,
        "list_block": lists and ("list_block" in binding or conventions["list_unit"] == "pages"),
        "tree": bool(binding.first("tree", "flat_mask", "tree_bias")),
        "append": appends,
        "rope": appends and "rotary_cos" in binding and "rotary_sin" in binding,
    }


def limits(binding: Binding, conventions: Conventions) -> dict[str, str]:
    found = {}
    sizes = "; ".join(f"shared_kv=true,{axis}!={size}" for axis, size in _LATENT.items())
    if always_shares_kv(binding, conventions):
        found["shared_kv=false"] = "its V is a part of its K"
    if features(binding, conventions)["shared_kv"] and conventions["latent_sizes"] == "deepseek":
        found[sizes] = "shares K and V only at dim 576, v_dim 512 and one KV head"
    if conventions["latent_sizes"] == "whole":
        found["v_dim!=dim; kv_heads>1"] = "its keys are one head, and its values too"
    if "ckv" in binding:
        found["v_dim==dim; kv_heads>1"] = "its keys are one head of two parts"
    elif "q_nope" in binding:
        found["v_dim==dim"] = "its queries have two parts"
    if takes_lists(binding, conventions):
        found["index_lists=none"] = "needs index lists"
        if "h" not in conventions["list_layout"]:
            found["index_lists=kv_head,kv_heads>1"] = "its heads share their lists"
        if conventions["list_unit"] == "pages":
            found["list_block!=page_size"] = "its lists name pages"
    if "flat_mask" in binding:
        found["tree!=none,window!=none"] = "its mask takes the place of a window"
    if "tree_bias" in binding:
        found["tree=random,batch>1"] = "takes one tree for all sequences"
    if "rotary_cos" in binding and "rotary_interleaved" not in binding:
        found["rope!=none"] = "does not say which channels RoPE pairs"
    for storage in ("paged", "packed_paged") if "k_new" in binding else ():
        if conventions.layout("kv", storage) != "bshd" or "kv" in binding:  # it would write into a copy
            found[f"append=true,storage={storage}"] = "append is judged only on token-major pages"
    return found


def definitions(conventions: Conventions, storage: str) -> dict[str, str]:
    """Returns source for the lists and the tree in the function's own form."""
    lists = "index_lists[None]" if "packed" in storage else "index_lists"
    found = {"lists": lists}
    if conventions["list_unit"] == "slots" and "paged" in storage:
        found = {
            "owner": f"{_OWNERS}.view(batch, -1, 1, 1)",
            "is_key": f"({lists} >= 0) & ({lists} < kv_lens[owner])",
            "position": f"{lists}.where(is_key, 0)",
            "lists": f"(page_table[owner, position // kv_len] * kv_len + position % kv_len).where(is_key, {lists})",
        }
    elif conventions["list_unit"] == "slots" and "packed" not in storage:  # the rows of a dense K are one pool
        first_slots = "torch.arange(batch, device=q.device).view(-1, 1, 1, 1).int() * kv_len"
        found = {"lists": f"({lists} + {first_slots}).where({lists} >= 0, {lists})"}
    layout = conventions["list_layout"]
    heads = "lists.expand(-1, -1, kv_heads, -1)" if "h" in layout else "lists[:, :, :1]"
    with_heads = layout if "h" in layout else layout.replace("d", "(hd)")
    return found | {
        "arranged_lists": f"{layouts.into(with_heads, heads)}.contiguous()",
        "list_lens": f"({_UP_TO_THE_LAST_ENTRY}).amax(-1).int()",
        "flat_tree": _FLAT_TREE,
        "flat_tree_offsets": "torch.nn.functional.pad((q_lens * kv_lens).cumsum(0), (1, 0))",
    }
