"""A naive float64 attention, and a driver that stores one problem in any way and holds the kernel to it."""

import itertools
import math
from dataclasses import dataclass, field

import torch

from attncheck.kernels import attention, attention_backward

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Largest error allowed, as a share of a tensor's largest value: a few roundings of each dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2, E4M3: 0.1, E5M2: 0.2}


def naive(q, k, v, *, causal=None, window=(-1, -1), chunk=0, scale=None, softcap=0.0, **extras):
    """Attends for one sequence: q (Sq, H, D), k and v (Sk, Hk, ·).

    Returns the output (Sq, H, Dv) and the LSE (H, Sq).
    """
    (q_len, heads, dim), kv_len = q.shape, k.shape[0]
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    i = torch.arange(q_len, device=q.device)[:, None] + (0 if causal == "top_left" else kv_len - q_len)
    j = torch.arange(kv_len, device=q.device)
    scores = scores + extras.get("bias", 0)
    if "slopes" in extras:
        scores = scores - extras["slopes"][:, None, None] * (i - j).abs()
    visible = (scores > -math.inf) & extras.get("mask", True)
    if causal:
        visible &= j <= i
    if window[0] >= 0:
        visible &= j >= i - window[0]
    if window[1] >= 0:
        visible &= j <= i + window[1]
    if chunk:
        visible &= i // chunk == j // chunk
    sinks = extras.get("sinks", q.new_full((heads,), -math.inf))
    logits = torch.cat([scores.masked_fill(~visible, -math.inf), sinks[:, None, None].expand(heads, q_len, 1)], -1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(-1).masked_fill(empty, 0)[..., :-1] * extras.get("keep", 1)
    return torch.einsum("hij,jhd->ihd", weights, v), logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


@dataclass
class Case:
    dtype: torch.dtype = torch.float16
    q_lens: tuple = (37, 37)
    kv_lens: tuple = (70, 70)
    heads: int = 2
    kv_heads: int = 1
    dim: int = 64
    v_dim: int | None = None
    keys: str = "dense"  # or padded, packed, gappy, paged; queries are packed if their lengths differ
    page: int = 16
    cache: str | None = None  # int4, int4x8 or fp8
    layout: str = "contiguous"  # or bhsd, transposed, strided, unaligned
    bias: str | None = None  # the axes of "bhqk" that it has
    float_bias: bool = False
    mask: str | None = None
    alibi: bool = False
    sinks: bool = False
    through_lse: bool = False
    options: dict = field(default_factory=dict)


def lay_out(x, layout):
    """Returns the same values with other strides, and NaN between them."""
    if layout in ("bhsd", "transposed"):
        other = -2 if layout == "bhsd" else -1
        return x.transpose(-3, other).contiguous().transpose(-3, other)
    if layout == "contiguous":
        return x
    buffer = poison((*x.shape[:-1], 2 * x.shape[-1] + 1), x)
    view = buffer[..., 1::2] if layout == "strided" else buffer[..., 1 : x.shape[-1] + 1]
    return view.copy_(x)


def poison(shape, like):
    """Returns memory with all bits set, which is NaN in every float type and in the header of an int4 row."""
    raw = torch.full((math.prod(shape) * like.element_size(),), 255, dtype=torch.uint8, device=like.device)
    return raw.view(like.dtype).view(shape) if raw.numel() else like.new_empty(shape)


def store(sequences, kind, page=16):
    """Returns the sequences (length, ...) in one tensor, and the index of each sequence's tokens in it."""
    lengths, first = [len(x) for x in sequences], sequences[0]
    if kind in ("dense", "padded"):
        shape = (len(lengths), max(lengths) + 3 * (kind == "padded"))
        places = [(b, slice(0, n)) for b, n in enumerate(lengths)]
    elif kind in ("packed", "gappy"):
        starts = [0, *itertools.accumulate(n + 5 * (kind == "gappy") for n in lengths)]
        shape, places = (starts[-1],), [slice(start, start + n) for start, n in zip(starts, lengths, strict=False)]
    else:
        table = page_table(lengths, page)
        shape = (table.numel(), page)
        places = [(table[b, torch.arange(n) // page], torch.arange(n) % page) for b, n in enumerate(lengths)]
    buffer = poison((*shape, *first.shape[1:]), first)
    bits = torch.uint8 if first.element_size() == 1 else first.dtype
    for place, x in zip(places, sequences, strict=True):
        buffer.view(bits)[place] = x.view(bits)
    return buffer, places


def page_table(lengths, page):
    pages = max(lengths) // page + 1
    return torch.randperm(len(lengths) * pages, generator=torch.Generator().manual_seed(0)).view(-1, pages)


def storage_options(case, k_places, device):
    def ints(values):
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    options = {}
    if len(set(case.q_lens)) > 1:
        options |= {"cu_seqlens_q": ints([0, *itertools.accumulate(case.q_lens)]), "max_seqlen_q": max(case.q_lens)}
    if case.keys == "packed":
        options["cu_seqlens_k"] = ints([0, *itertools.accumulate(case.kv_lens)])
    elif case.keys != "dense":
        options["kv_lens"] = ints(case.kv_lens)
    if case.keys == "gappy":
        options |= {"kv_starts": ints([place.start for place in k_places]), "max_seqlen_k": max(case.kv_lens)}
    if case.keys == "paged":
        options["page_table"] = ints(page_table(case.kv_lens, case.page))
    return options


def pack_int4(x, groups):
    """Returns the int32 words of x (length, heads, dim), and the values that they stand for."""
    grouped = x.float().unflatten(-1, (groups, -1))
    shift = grouped.amin(-1, keepdim=True).half()
    scale = ((grouped.amax(-1, keepdim=True) - shift) / 15).clamp(min=1e-3).half()
    codes = ((grouped - shift) / scale).round().clamp(0, 15)
    nibbles = codes.flatten(-2).long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4, device=x.device)
    header = torch.cat([scale, shift], -1).view(torch.int32)[..., 0]
    return torch.cat([header, nibbles.sum(-1).int()], -1), (codes.double() * scale + shift).flatten(-2)


def encode(name, xs, case):
    """Returns what the kernel gets for the sequences `xs`, their exact values, and the options that decode them."""
    if case.cache and name != "q":
        if case.cache != "fp8":
            words, values = zip(*(pack_int4(x, 8 if case.cache == "int4x8" else 1) for x in xs), strict=True)
            return words, values, {}
        scales = [x.abs().amax(-1) / 448 for x in xs]
        codes = [(x / s[..., None]).to(E4M3) for x, s in zip(xs, scales, strict=True)]
        values = [c.double() * s[..., None] for c, s in zip(codes, scales, strict=True)]
        return codes, values, {f"{name}_scale": store(scales, case.keys, case.page)[0]}
    codes = [x.to(case.dtype) for x in xs]
    group = xs[0].shape[1] // case.kv_heads
    if case.dtype in (E4M3, E5M2):
        descale = torch.rand(len(xs), case.kv_heads, device=xs[0].device) + 0.5
        values = [c.double() * d.repeat_interleave(group)[:, None] for c, d in zip(codes, descale, strict=True)]
        return codes, values, {f"{name}_descale": descale}
    if case.options.get("quantize"):
        return codes, [round_to_e4m3(c.float(), group) if len(c) else c.double() for c in codes], {}
    return codes, [c.double() for c in codes], {}


def round_to_e4m3(x, group):
    scale = (x.abs().amax((0, 2)).view(-1, group).amax(1) / 448).repeat_interleave(group)[:, None]
    return (x / scale).to(E4M3).double() * scale


def read_dropout(case, device):
    """Returns the kernel's dropout factors (B, H, Sq, Sk), read through zero queries and an identity for V."""
    batch, q_len, kv_len = len(case.q_lens), max(case.q_lens), max(case.kv_lens)
    q, k = (torch.zeros(batch, n, h, 1, device=device) for n, h in ((q_len, case.heads), (kv_len, 1)))
    v = torch.eye(kv_len, device=device)[None, :, None].expand(batch, -1, 1, -1)
    out = attention(q, k, v, dropout=case.options["dropout"], seed=case.options["seed"])
    return (out.transpose(1, 2) != 0).double() / (1 - case.options["dropout"])


def score_options(case, kv_slots, out_dtype, device):
    full = dict(zip("bhqk", (len(case.q_lens), case.heads, max(case.q_lens), kv_slots), strict=True))

    def draw(axes):  # stored with its axes reversed, so that no stride is the usual one
        return torch.randn([full[a] if a in axes else 1 for a in "kqhb"], device=device).permute(3, 2, 1, 0)

    options = {}
    if case.bias is not None:
        bias = draw(case.bias).to(torch.float32 if case.float_bias else out_dtype)
        options["bias"] = bias.masked_fill_(bias < -1.5, -math.inf)
    if case.mask is not None:
        options["mask"] = draw(case.mask) > -0.5
    if case.alibi:
        options["alibi_slopes"] = torch.rand(full["b"], case.heads, device=device) / 8
    if case.sinks:
        options["sinks"] = 2 * torch.randn(case.heads, device=device)
    return options


def expected(case, values, options, leaves, device):
    """Returns the outputs and LSEs of all sequences."""
    keep = read_dropout(case, device) if case.options.get("dropout") else None
    shared = {name: options[name] for name in ("causal", "window", "chunk", "scale", "softcap") if name in options}
    results = []
    for b, (q, k, v) in enumerate(zip(*values, strict=True)):
        extras = {"sinks": leaves["sinks"]} if case.sinks else {}
        for name, x in (("bias", leaves.get("bias")), ("mask", options.get("mask")), ("keep", keep)):
            if x is not None:
                extras[name] = x[b % len(x), :, : len(q), : len(k)]
        if case.alibi:
            extras["slopes"] = options["alibi_slopes"][b].double()
        results.append(naive(q, k, v, **shared, **extras))
    return zip(*results, strict=True)


def assert_close(name, actual, wanted, tolerance, floor=1.0):
    actual, wanted = actual.detach().double(), wanted.detach()
    assert actual.shape == wanted.shape, name
    finite = wanted.isfinite()
    assert torch.equal(actual[~finite], wanted[~finite]), f"{name}: wrong infinities"
    if finite.any():
        error = (actual - wanted)[finite].abs().max().item()
        limit = tolerance * max(wanted[finite].abs().max().item(), floor)
        assert error <= limit, f"{name}: error {error:.3g} is over {limit:.3g}"


def check(case, device):
    """Run the case forward and, where the storage allows it, backward."""
    torch.manual_seed(0)
    is_fp8 = case.dtype in (E4M3, E5M2)
    out_dtype = torch.bfloat16 if is_fp8 else case.dtype
    tolerance = TOLERANCE[E4M3 if case.options.get("quantize") else case.dtype]
    q_kind = "packed" if len(set(case.q_lens)) > 1 else "dense"

    tensors, values, places, options = [], [], [], dict(case.options)
    for name, lengths, shape, kind in (
        ("q", case.q_lens, (case.heads, case.dim), q_kind),
        ("k", case.kv_lens, (case.kv_heads, case.dim), case.keys),
        ("v", case.kv_lens, (case.kv_heads, case.v_dim or case.dim), case.keys),
    ):
        codes, exact, decoding = encode(name, [torch.randn(n, *shape, device=device) for n in lengths], case)
        stored, where = store(codes, kind, case.page)
        tensors.append(lay_out(stored, case.layout))
        values.append([x.requires_grad_() for x in exact])
        places.append(where)
        options |= decoding
    options |= storage_options(case, places[1], device) | score_options(case, tensors[1].shape[1], out_dtype, device)
    leaves = {name: options[name].double().requires_grad_() for name in ("bias", "sinks") if name in options}
    has_backward = case.keys != "paged" and not case.cache
    inputs = [*tensors, *(options[name] for name in leaves)]
    for x in inputs:
        x.requires_grad_(has_backward and not is_fp8)

    out, lse = attention(*tensors, **options, return_lse=True)
    outs, lses = expected(case, values, options, leaves, device)
    wanted_out, wanted_lse = store(outs, q_kind)[0], store([x.T for x in lses], q_kind)[0].mT
    assert (out.dtype, lse.dtype) == (out_dtype, torch.float32)
    assert_close("out", out, wanted_out, tolerance, floor=0.1)
    assert_close("lse", lse, wanted_lse, 2e-3 if tolerance >= TOLERANCE[E4M3] else 3e-6)
    if not has_backward:
        return

    dout = lay_out(torch.randn_like(out), case.layout)
    dlse = torch.randn_like(lse) * case.through_lse
    if is_fp8:
        gradients = [x for x in attention_backward(dout, *tensors, out, lse, **options) if x is not None]
    elif case.through_lse:
        gradients = torch.autograd.grad((out, lse), inputs, (dout, dlse))
    else:
        gradients = torch.autograd.grad(out, inputs, dout)
    loss = sum(
        (o * dout[place]).sum() + (x.T.nan_to_num(neginf=0) * dlse.mT[place]).sum()
        for o, x, place in zip(outs, lses, places[0], strict=True)
    )
    loss.backward()
    for name, gradient, exact, where in zip(("dq", "dk", "dv"), gradients, values, places, strict=False):
        wanted = torch.zeros_like(gradient, dtype=torch.float64)
        for place, x in zip(where, exact, strict=True):
            wanted[place] = x.grad
        assert gradient.dtype == out_dtype
        assert_close(name, gradient, wanted, 2 * tolerance)
    for (name, leaf), gradient in zip(leaves.items(), gradients[3:], strict=True):
        assert gradient.dtype == options[name].dtype
        terms = max(1, sum(case.q_lens) * case.heads / leaf.numel())
        assert_close(f"d{name}", gradient, leaf.grad, 2 * tolerance, floor=terms**0.5)
