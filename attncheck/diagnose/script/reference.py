"""Source code for a naive float64 reference, with only the options that one call uses."""

import textwrap

from attncheck.cases.readers import OPEN
from attncheck.inputs import Call

_QUERIES = {False: "x[b]", True: "x[cu_seqlens_q[b] : cu_seqlens_q[b + 1]]"}
_PAGES = "x[page_table[b].long()].flatten(0, 1)[: kv_lens[b]]"
_KEYS = {
    "dense": "x[b]",
    "padded": "x[b, : kv_lens[b]]",
    "packed": "x[cu_seqlens_k[b] : cu_seqlens_k[b + 1]]",
    "gappy": "x[kv_starts[b] : kv_starts[b] + kv_lens[b]]",
    "paged": _PAGES,
    "packed_paged": _PAGES,
}
_FROM_INT4 = """
def from_int4(words, groups={groups}):  # each group's fp16 scale and shift, then eight codes to a word
    step, shift = words[..., :groups].contiguous().view(torch.float16).double().unflatten(-1, (-1, 2)).split(1, -1)
    codes = words[..., groups:, None] >> torch.arange(0, 32, 4, device=device) & 15
    return (codes.flatten(-2).unflatten(-1, (groups, -1)) * step + shift).flatten(-2)
"""


def reference_source(call: Call, *, dead_rows_count: bool) -> str:
    """Sets `truth`, from a tensor's name to its values with all sequences end to end, and `queries` and `keys`."""
    case, gradients = call.case, call.do is not None
    parts = [
        f"def queries(x, b):  # the rows of sequence b\n    return {_QUERIES[case.packed_queries]}\n\n",
        f"def keys(x, b):\n    return {_KEYS[case.storage]}\n\n",
    ]
    if case.cache.startswith("int4"):
        parts.append(_FROM_INT4.format(groups=8 if case.cache == "int4_g8" else 1).lstrip() + "\n")
    shared = [name for name in ("bias", "sinks") if getattr(call, name) is not None]
    learned = [name for name in shared if f"d{name}" in call.differentiable()]
    parts += [f"{name}64 = {name}.detach().double(){'.requires_grad_()' * (name in learned)}" for name in shared]

    results = {"out": "O.detach()"} | ({"lse": "S.detach().logsumexp(-1).T"} if call.return_lse else {})
    body = [*_operands(call), *_scores(call), *_softmax(call)]
    if not dead_rows_count:
        body.append("undefined = S[..., : len(K)].isneginf().all(-1).T[..., None]  # rows with no keys")
        results["out"] += ".masked_fill(undefined, torch.nan)"
    if gradients:
        body.append("O.backward(queries(do, b).double())")
        results |= {"dq": "Q.grad", "dk": "K.grad", "dv": "V.grad"}
    body.append(f"sequences.append(dict({', '.join(f'{name}={value}' for name, value in results.items())}))")
    parts += [
        f"sequences = []\nfor b in range({len(call.lengths)}):",
        textwrap.indent("\n".join(body), "    "),
        "truth = {name: torch.cat([each[name] for each in sequences]) for name in sequences[0]}",
        *(f'truth["d{name}"] = {name}64.grad' for name in learned),
    ]
    return "\n".join(parts)


def _operands(call: Call) -> list[str]:
    """Sets Q (n, H, D), K (m, Hk, D) and V in float64."""
    case, lines = call.case, []
    for name in "qkv":
        rows = "queries" if name == "q" else "keys"
        value = f"{rows}({name}.detach().double(), b)"
        if name != "q" and case.cache.startswith("int4"):
            value = f"from_int4({rows}({name}, b))"
        elif name != "q" and case.cache == "fp8":
            value += f" * keys({name}_scale, b)[..., None]"
        if (descale := getattr(call, f"{name}_descale")) is not None:
            repeat = f".repeat_interleave({case.group})" if name == "q" and case.group > 1 else ""
            value += f" * {name}_descale" + (f"[b]{repeat}[:, None]" if descale.ndim == 2 else "")
        lines.append(f"{name.upper()} = {value}")
    return lines + (["Q, K, V = (x.requires_grad_() for x in (Q, K, V))"] if call.do is not None else [])


def _grouped(call: Call, name: str) -> str:
    return f"{name}.repeat_interleave({call.case.group}, 1)" if call.case.group > 1 else name


def _of_sequence(call: Call, name: str, variable: str) -> str:
    which = "b" if len(getattr(call, name)) > 1 else "0"
    return f"{variable}[{which}]" if call.case.storage == "dense" else f"{variable}[{which}, ..., : len(K)]"


def _scores(call: Call) -> list[str]:
    """Sets S (H, n, m), with -inf where a key is hidden."""
    lines = [f'S = torch.einsum("ihd,jhd->hij", Q, {_grouped(call, "K")}) * {call.softmax_scale!r}']
    if call.softcap:
        lines.append(f"S = {call.softcap!r} * torch.tanh(S / {call.softcap!r})")
    if call.case.has_diagonal:
        offset = "" if call.causal == "top_left" else " + len(K) - len(Q)"
        lines.append(f"i = torch.arange(len(Q), device=device)[:, None]{offset}  # each query's diagonal")
        lines.append("j = torch.arange(len(K), device=device)")
    if call.bias is not None:
        lines.append(f"S = S + {_of_sequence(call, 'bias', 'bias64')}")
    if call.alibi is not None:
        lines.append(f"S = S - alibi{'[b]' * (call.alibi.ndim == 2)}.double()[:, None, None] * (i - j).abs()")
    left, right = call.window
    hidden = {
        "(j > i)": call.is_causal,
        f"(j < i - {left})": left != OPEN,
        f"(j > i + {right})": right != OPEN,
        f"(j // {call.chunk} != i // {call.chunk})": call.chunk > 0,
        "S.isneginf()": call.case.bias_inf,
    }
    terms = [term for term, used in hidden.items() if used]
    terms += [] if call.mask is None else [f"~{_of_sequence(call, 'mask', 'mask')}"]
    return lines + ([f"S = S.masked_fill({' | '.join(terms)}, -torch.inf)"] if terms else [])


def _softmax(call: Call) -> list[str]:
    """Sets O (n, H, Dv)."""
    lines, without_sink = [], ""
    if call.sinks is not None:
        lines.append("S = torch.cat((S, sinks64[:, None, None].expand(-1, len(Q), 1)), -1)")
        without_sink = "[..., :-1]"
    return [
        *lines,
        f"P = S.softmax(-1).nan_to_num(0){without_sink}  # a row with no keys gives zero",
        f'O = torch.einsum("hij,jhd->ihd", P, {_grouped(call, "V")})',
    ]
