"""Source code for a naive float64 reference, with only the options that one call uses."""

import textwrap

from attncheck.attention.formats import CACHES
from attncheck.attention.option import Modifier
from attncheck.attention.options import options_in
from attncheck.inputs import Call
from attncheck.inputs.placements import STORAGES


def reference_source(call: Call, *, dead_rows_count: bool) -> str | None:
    """Returns source that sets `queries`, `keys` and `truth`; None if an option cannot be written out.

    `truth` maps each tensor's name to its values, with all sequences end to end.
    """
    case, options = call.case, options_in(vars(call))
    statements = [option.source(call) for option in options]
    if None in statements:
        return None
    of_queries, of_keys = STORAGES[case.storage]
    parts = [
        f"def queries(x, b):  # the rows of sequence b\n    return {of_queries.source()}\n\n",
        f"def keys(x, b):\n    return {of_keys.source()}\n\n",
    ]
    if case.cache != "none" and (definitions := CACHES[case.cache].decode_source("k")[0]):
        parts.append(definitions + "\n")
    if call.rotary_cos is not None:
        parts.append(_rotate(call))
    shared = [option.name for option in options if isinstance(option, Modifier) and option.learned]
    learned = [name for name in shared if f"d{name}" in call.differentiable()]
    parts += [f"{name}64 = {name}.detach().double()" for name in shared]
    parts += [f"{name}64.requires_grad_()" for name in learned]

    results = {"out": "O.detach()"} | ({"lse": "S.detach().logsumexp(-1).T"} if call.return_lse else {})
    body = [
        *_operands(call),
        f'S = torch.einsum("ihd,jhd->hij", Q, {_grouped(call, "K")}) * {call.softmax_scale!r}',
        *_positions(call),
        *filter(None, statements),
        "P = S.softmax(-1).nan_to_num(0)[..., : len(K)]  # a row with no keys gives zero",
        f'O = torch.einsum("hij,jhd->ihd", P, {_grouped(call, "V")})',
    ]
    if not dead_rows_count:
        body.append("undefined = S[..., : len(K)].isneginf().all(-1).T[..., None]  # rows with no keys")
        results["out"] += ".masked_fill(undefined, torch.nan)"
    if call.k_new is not None:
        results |= {"k": "K", "v": "V"}
    if call.do is not None:
        body.append("O.backward(queries(do, b).double())")
        results |= {"dq": "Q.grad", "dk": "K.grad"} | ({} if call.shared_kv else {"dv": "V.grad"})
    body.append(f"sequences.append(dict({', '.join(f'{name}={value}' for name, value in results.items())}))")
    parts += [
        f"sequences = []\nfor b in range({len(call.lengths)}):",
        textwrap.indent("\n".join(body), "    "),
        "truth = {name: torch.cat([each[name] for each in sequences]) for name in sequences[0]}",
        *(f'truth["d{name}"] = {name}64.grad' for name in learned),
    ]
    return "\n".join(parts)


def _operands(call: Call) -> list[str]:
    """Returns lines that set Q (n, H, D), K (m, Hk, D) and V in float64."""
    case, lines = call.case, []
    names = "qk" if call.shared_kv else "qkv"
    for name in names:
        value = f"{'queries' if name == 'q' else 'keys'}({name}.detach().double(), b)"
        if name != "q" and case.cache != "none":
            value = CACHES[case.cache].decode_source(name)[1]
        if (descale := getattr(call, f"{name}_descale")) is not None:
            repeat = f".repeat_interleave({case.group})" if name == "q" and case.group > 1 else ""
            value += f" * {name}_descale" + (f"[b]{repeat}[:, None]" if descale.ndim == 2 else "")
        lines.append(f"{name.upper()} = {value}")
    if call.k_new is not None:
        lines += _appending(call, names)
    if call.do is not None:
        leaves = ", ".join(names.upper())
        lines.append(f"{leaves} = (x.requires_grad_() for x in ({leaves}))")
    if call.shared_kv:
        lines.append(f"V = K[..., :{call.v.shape[-1]}]")
    return lines


def _appending(call: Call, names: str) -> list[str]:
    """Returns lines that put the new rows after the cached ones, and rotate them and the queries."""
    lines = ["cached = len(K) - len(Q)"]
    new = {name: f"queries({name}_new, b).double()" for name in names[1:]}
    if call.rotary_cos is not None:
        in_order = call.is_causal or call.case.windowed or call.chunk
        lines.append(f"Q = rotate(Q, slice(cached, {'len(K)' if in_order else 'cached + 1'}))")
        new["k"] = f"rotate({new['k']}, slice(cached, len(K)))"
    return lines + [f"{name.upper()} = torch.cat(({name.upper()}[:cached], {rows}))" for name, rows in new.items()]


def _rotate(call: Call) -> str:
    assert call.rotary_cos is not None
    half = call.rotary_cos.shape[1]
    start = call.k.shape[-1] - 2 * half if call.shared_kv else 0
    middle, end = start + half, start + 2 * half
    first, second = f"{start}:{middle}", f"{middle}:{end}"
    if call.rotary_interleaved:
        first, second = f"{start}:{end}:2", f"{start + 1}:{end}:2"
    return (
        "def rotate(x, positions):\n"
        "    cos, sin = (table[positions, None].double() for table in (rotary_cos, rotary_sin))\n"
        f"    a, b, x = x[..., {first}], x[..., {second}], x.clone()\n"
        f"    x[..., {first}], x[..., {second}] = a * cos - b * sin, a * sin + b * cos\n"
        "    return x\n\n"
    )


def _grouped(call: Call, name: str) -> str:
    return f"{name}.repeat_interleave({call.case.group}, 1)" if call.case.group > 1 else name


def _positions(call: Call) -> list[str]:
    if not call.case.has_diagonal:
        return []
    offset = "" if call.causal == "top_left" else " + len(K) - len(Q)"
    return [
        f"i = torch.arange(len(Q), device=device)[:, None]{offset}  # each query's diagonal",
        "j = torch.arange(len(K), device=device)",
    ]
