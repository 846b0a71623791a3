"""A plain attention kernel that makes a chosen mistake. It shares no code with the reference or the diagnosis."""

import math

import torch

from attncheck.backends.base import Backend
from attncheck.cases import Case
from attncheck.cases.features import FEATURES
from attncheck.checks import Trial, run_check
from attncheck.inputs import DTYPES, Outputs


def rows(x, call, b, is_key, bug):
    m = call.lengths[b][1]
    if not is_key:
        return x[b] if call.cu_seqlens_q is None else x[call.cu_seqlens_q[b] : call.cu_seqlens_q[b + 1]]
    if call.page_table is not None:
        pages = call.page_table[b].long()
        if bug == "no_page_table":
            pages = (torch.arange(len(pages)) + b * len(pages)) % len(x)
        if bug == "short_table":
            pages = pages * (torch.arange(len(pages)) < 1)
        return x[pages].flatten(0, 1)[: m + -m % x.shape[1] if bug == "whole_pages" else m]
    if bug == "joined":
        return x
    starts = call.cu_seqlens_k if call.kv_starts is None else call.kv_starts
    return x[b, : None if bug == "whole_cache" else m] if starts is None else x[starts[b] : starts[b] + m]


def contiguous_read(x):
    return x.as_strided(x.shape, torch.empty(x.transpose(1, 2).shape).transpose(1, 2).stride())


def cut_to_tf32(x):
    return x + ((x.detach().contiguous().view(torch.int32) & -8192).view(torch.float32) - x.detach())


def to_int8(x):
    step = x.detach().abs().amax(-1, keepdim=True) / 127 + 1e-30
    return x + ((x / step).round() * step - x).detach()


def operands(call, b, bug):
    """Returns q, k and v of one sequence as (H, S, D), in float32."""
    found = []
    for name in "qkv":
        x = getattr(call, name)
        x = contiguous_read(x) if bug == "no_strides" else x
        if bug.startswith("v_with_k_strides") and name == "v":
            x = x.as_strided(x.shape, (call.k.stride(0), x.stride(1), call.k.stride(2), 1))
        x = rows(x.float(), call, b, name != "q", bug).transpose(0, 1)
        descale = getattr(call, f"{name}_descale")
        if descale is not None and bug != f"no_{name}_descale":
            x = (
                x
                * (descale[b].repeat_interleave(len(x) // descale.shape[1]) if descale.ndim == 2 else descale)[
                    :, None, None
                ]
            )
        found.append(x)
    q, k, v = found
    match bug:
        case "v_as_dim_keys":
            v = v.reshape(len(v), v.shape[2], v.shape[1]).mT
        case "v_as_keys_dim":
            v = v.mT.reshape(v.shape)
        case "axes":
            q, k, v = (x.transpose(0, 1).reshape(x.shape) for x in (q, k, v))
        case "tf32":
            q, k, v = map(cut_to_tf32, (q, k, v))
        case "fp8":
            q, k, v = (x + (x.to(torch.float8_e4m3fn).float() - x).detach() for x in (q, k, v))
        case "int8":
            q, k = to_int8(q), to_int8(k)
        case "rolled_v":
            v = v.roll(1, 1)
        case "last_channel":
            q = q * (torch.arange(q.shape[2]) < q.shape[2] - 1)
        case "noisy_k":
            k = k + 0.03 * k.detach().roll(1, 2)
        case "k_first_tile":
            k = k[:, torch.arange(k.shape[1]) % 16]
        case "k_of_sequence_0":
            k = k + (rows(call.k.float(), call, 0, True, "").transpose(0, 1) - k).detach()
        case "q_first_head":
            q = q[:1].expand_as(q)
        case "q_with_k_stride":
            strides = call.q.stride(0), call.k.stride(1), *call.q.stride()[2:]
            q = call.q.as_strided(call.q.shape, strides)[b].float().transpose(0, 1)
        case "v_from_row_0":
            v = call.v[: v.shape[1]].float().transpose(0, 1)
        case "first_kv_head":
            k, v = k[:1].expand_as(k), v[:1].expand_as(v)
    group = len(q) // len(k)
    heads = torch.arange(len(q)) % len(k) if bug == "round_robin" else torch.arange(len(q)) // group
    k, v = k[heads], v[heads]
    if bug == "first_of_group":
        first = (torch.arange(len(q)) % group == 0)[:, None, None]
        k, v = (torch.where(first, x, x.detach()) for x in (k, v))
    return q, k, v


def hidden_keys(call, b, i, j, bug):
    left, right = (math.inf if side < 0 or bug == "no_window" else side for side in call.window)
    left, right = left - (bug == "short_left") - 3 * (bug == "left_by_3"), right + (bug == "long_right")
    if (call.is_causal and bug != "no_causal") or bug == "always_causal":
        right = {"strict": -1, "peek": 1, "peek_2": 2}.get(bug, 0)
    hidden, m = (j < i - left) | (j > i + right), call.lengths[b][1]
    if call.chunk and bug != "no_chunk":
        hidden = hidden | (j // call.chunk != i // call.chunk)
    if call.mask is not None and bug not in ("no_mask", "mask_added"):
        mask = call.mask[b % len(call.mask), ..., :m]
        if bug == "first_mask":
            mask = call.mask[0, ..., :m]
        hidden = hidden | (mask if bug == "inverted" else ~mask)
    lost = {"last_key": j == m - 1, "key_17": j == 17, "partial_tile": j >= m // 32 * 32, "odd_keys": j % 2 == 1}
    return hidden | lost.get(bug, False)


def scores(call, b, q, k, bug):
    n, m = call.lengths[b]
    scale = q.shape[-1] ** -0.5 if bug == "default_scale" else call.softmax_scale
    scale = {"no_scale": 1.0, "double_scale": 2 * scale, "squared_scale": scale**2, "odd_scale": 1.13 * scale}.get(
        bug, scale
    )
    s = q @ k.mT * scale
    if bug == "unscaled_cap":
        s = s.tanh() * call.softcap
    elif bug == "flat_cap":
        s = s + (call.softcap * (s / call.softcap).tanh() - s).detach()
    elif bug == "steep_cap":
        t = (s.detach() / call.softcap).tanh()
        s = call.softcap * t + (s - s.detach()) * (1 + t * t)
    elif call.softcap and bug not in ("no_softcap", "late_cap", "cap_after_bias"):
        s = (
            call.softcap * (s / call.softcap).clamp(-1, 1)
            if bug == "clamped"
            else call.softcap * (s / call.softcap).tanh()
        )
    top_left = (call.causal == "top_left") != (bug == "other_corner")
    i, j = torch.arange(n)[:, None] + (0 if top_left else m - n), torch.arange(k.shape[1])
    if call.bias is not None:
        bias = call.bias[b % len(call.bias), ..., :m].float()
        bias = bias.flip(-1) if bug == "flipped_bias" else bias
        s = s + bias * {"no_bias": 0, "early_bias": scale, "base_2_bias": math.log(2)}.get(bug, 1)
    if bug == "cap_after_bias":
        s = call.softcap * (s / call.softcap).tanh()
    if call.alibi is not None and bug != "no_alibi":
        slopes = call.alibi if call.alibi.ndim == 1 else call.alibi[b]
        slopes = {"alibi_sign": -slopes, "first_slope": slopes[:1]}.get(bug, slopes)
        s = s - slopes[:, None, None] * (i - j).abs()
    if bug == "mask_added":
        s = s + call.mask[b % len(call.mask), ..., :m]
    if bug == "key_twice":
        s = s + math.log(2) * (j == m // 2)
    s = s.masked_fill(hidden_keys(call, b, i, j, bug), -1e30 if bug == "finite_mask" else -math.inf)
    return call.softcap * (s / call.softcap).tanh() if bug == "late_cap" else s


def leftovers(like):
    """Returns memory that is never written. It is a buffer of NaN, since an empty one could be right by luck."""
    return torch.full_like(like, math.nan)


def tiled(s, v, bug, tile=16):
    """Returns the output of an online softmax."""
    top, total, acc = s.new_full((*s.shape[:2], 1), -1e30), 0, 0
    for s_tile, v_tile in zip(s.split(tile, -1), v.split(tile, 1), strict=True):
        before, top = top, torch.maximum(top, s_tile.detach().amax(-1, keepdim=True))
        p, shrink = (s_tile - top).exp(), (before - top).exp()
        total = total * (1 if bug == "stale_sum" else shrink) + p.sum(-1, keepdim=True)
        acc = acc * {"stale_acc": 1, "last_tile": 0}.get(bug, shrink) + p @ v_tile
        acc = acc.half().float() if bug == "half_acc" else acc
    return acc if bug == "undivided" else acc / total.clamp(min=1e-30)


def attend(call, b, bug, keep, saved=None):
    """Returns out (S, H, D) and lse (H, S). With `saved`, the gradient is that of a backward which reuses those two."""
    q, k, v = operands(call, b, bug)
    s = scores(call, b, q, k, bug)
    if saved is not None:
        out = {"no_delta": 0 * saved[0], "shifted_delta": saved[0].roll(1, 0)}.get(bug, saved[0])
        lse = saved[1].roll(1, 1) if bug == "shifted_lse" else saved[1]
        p = (s - lse.nan_to_num(neginf=math.inf)[..., None]).exp()
        if bug == "short_loop":  # dK and dV miss the later queries
            late = (torch.arange(q.shape[1]) >= 16)[:, None]
            own = (scores(call, b, q, k.detach(), "") - lse.nan_to_num(neginf=math.inf)[..., None]).exp()
            weighted, p = torch.where(late, own @ v.detach(), p @ v), torch.where(late, own, p)
            return weighted.transpose(0, 1) - p.sum(-1).T[..., None] * out, None
        if bug == "no_p":
            p = p.detach() + (s - s.detach()).nan_to_num(0).masked_fill(s.isinf(), 0)
        return (p @ v).transpose(0, 1) - p.sum(-1).T[..., None] * out, None
    extra = [s.new_full((*s.shape[:2], 1), -math.inf)]
    if call.sinks is not None:
        extra.append(call.sinks[:, None, None].expand(*s.shape[:2], 1) - (1e30 if bug == "no_sinks" else 0))
        if bug == "one_row_of_sinks":
            extra[-1] = extra[-1] - 1e30 * (torch.arange(s.shape[1]) > 0)[:, None]
    if bug == "padding":
        extra.append(s.new_zeros(*s.shape[:2], -s.shape[2] % 64))
    whole = torch.cat((s, *extra), -1)
    top = whole.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    dead = (whole.detach() < -1e29).all(-1, keepdim=True) & (bug != "finite_mask")
    top = {"no_max": 0 * top, "max_from_0": top.clamp(min=0)}.get(bug, top.masked_fill(dead, 0))
    total = (whole - top).exp().sum(-1, keepdim=True) + (bug == "epsilon") * 0.05
    p = (s - top).exp() / (total if bug == "nan_rows" else total.masked_fill(dead, 1))
    if keep is not None:
        p = p * keep[b, :, : p.shape[1], : p.shape[2]] / (1 if bug == "no_rescale" else 1 - call.dropout)
    out, lse = p @ v, (top + total.log())[..., 0].detach()
    if bug == "nan_first_block":
        out = out.masked_fill(s[..., :16].isneginf().all(-1, keepdim=True) & ~dead, math.nan)
    if bug == "nan_last_split":
        out = out.masked_fill(s[..., 32:].isneginf().all(-1, keepdim=True), math.nan)
    match bug:
        case "stale_acc" | "stale_sum" | "last_tile" | "undivided" | "half_acc":
            out = tiled(s, v, bug, 1 if bug == "half_acc" else 16)
        case "unwritten" | "unwritten_zeros":
            whole, out = out, (leftovers if bug == "unwritten" else torch.zeros_like)(out)
            out[:, :-1] = whole[:, :-1]
        case "added_zeros":
            whole, out = out, torch.zeros_like(out)
            out[:, :-1] += whole[:, :-1]
            out[:, -1] += 0
        case "stale_scratch":
            out = out + leftovers(out)
        case "fp8_weights":
            out = (s - top).exp().to(torch.float8_e4m3fn).to(v.dtype) / total @ v
        case "rolled_out":
            out = out.roll(5, 1)
        case "lse_sink_overflow":
            peak = s.detach().amax(-1).float()
            lse = (
                peak
                + ((s.detach().float() - peak[..., None]).exp().sum(-1) + (extra[1][..., 0].float() - peak).exp()).log()
            )
        case "lse_only_max":
            lse = top[..., 0]
        case "lse_base_2":
            lse = lse / math.log(2)
        case "lse_no_max":
            lse = lse - top[..., 0]
        case "lse_unscaled":
            lse = lse / call.softmax_scale
        case "lse_plus_1":
            lse = lse + 1
        case "lse_rolled":
            lse = lse.roll(1, 1)
        case "zeros":
            out = out * 0
        case "all_nan":
            out = out * math.nan
        case "last_rows":
            out = out * (torch.arange(out.shape[1]) < out.shape[1] // 32 * 32)[:, None]
        case "second_head":
            out = out + (torch.arange(len(out)) % 2 == 1)[:, None, None]
    return out.transpose(0, 1), lse


def whole_batch(call, bug, keep=None, saved=None):
    parts = [attend(call, b, bug, keep, saved and saved[b]) for b in range(len(call.lengths))]
    return (torch.cat if call.cu_seqlens_q is not None else torch.stack)([out for out, _ in parts]), parts


class Mistaken(Backend):
    """`bug` names the mistake; `backward:bug` makes it in the backward alone; `when` limits it to some cases."""

    dtypes = tuple(DTYPES)
    features = tuple(name for name in FEATURES if "cache" not in name)
    lse_limits = {}  # noqa: RUF012
    backward_limits = {"dtype=e4m3|e5m2": "no fp8 backward"}  # noqa: RUF012
    layout = "bhsd"
    precision = "fused"
    device = torch.device("cpu")

    def __init__(self, bug="", when=lambda case: True):
        self.bug, self.when = bug, when

    def forward(self, call):
        bug = self.bug if self.when(call.case) else ""
        if bug == "raises":
            raise IndexError("tile out of range")
        shape = len(call.lengths), call.q.shape[-2], call.max_q_len, call.max_kv_len
        out, parts = whole_batch(call, bug, torch.rand(shape) >= call.dropout if call.dropout else None)
        lses = [lse for _, lse in parts]
        lse = torch.stack(lses) if call.cu_seqlens_q is None else torch.cat(lses, 1)
        state = bug, [(out.detach(), lse) for out, lse in parts]
        return Outputs(
            out.to(torch.bfloat16 if call.case.fp8 else call.q.dtype), lse if call.return_lse else None, state=state
        )

    def backward(self, call, outputs):
        bug, saved = outputs.state
        if bug.startswith("backward:"):
            stale = whole_batch(call, bug.removeprefix("backward:"), saved=saved)[0].to(outputs.out.dtype)
            return super().backward(call, outputs.replace(out=stale)).replace(out=outputs.out)
        got = super().backward(call, outputs)
        match bug:
            case "dk_unscaled":
                got.dk = got.dk / call.softmax_scale
            case "dq_padding":  # a key of zeros whose weight is not masked
                weight = torch.stack([(0 - lse).exp().T for _, lse in saved]).to(got.dq.dtype)
                got.dq = got.dq + weight[..., None] * 0
            case "dk_first_key_overwritten":  # by a store past the end of the sequence before
                for x in (got.dk, got.dv):
                    x[1:, 0] = 0
            case "dk_reads_zeros_for_v":  # in the last head
                call.v = (call.v.detach() * (torch.arange(call.v.shape[2]) == 0)[:, None]).requires_grad_()
                stale = whole_batch(call, "", saved=saved)[0].to(outputs.out.dtype)
                got = super().backward(call, outputs.replace(out=stale)).replace(out=outputs.out, dv=got.dv)
            case "dq_garbage":
                got.dq = got.dq + 100 * (torch.arange(got.dq.shape[-3]) % 7 == 3)[:, None, None].to(got.dq.dtype)
        return got


def failure(bug, case, check="forward", when=lambda case: True):
    trial = Trial(Mistaken(bug, when), Case.parse(case))
    if trial.case.dropout:  # a size limit also limits the calls that the statistics take
        trial.backend.interpreted = True
    outcome = run_check(trial, check)
    assert outcome.status in ("fail", "error"), (outcome.status, outcome.reason)
    return trial, check, outcome


# Mistake: the cause that names it, and the axes that it needs.
LISTED = {
    "v_as_dim_keys": ("v_transposed", ""),
    "v_as_keys_dim": ("v_transposed", ""),
    "axes": ("axes_swapped", "heads=4"),
    "round_robin": ("round_robin_heads", "heads=6,kv_heads=2"),
    "no_strides": ("ignored_strides", "layout=sliced"),
    "v_with_k_strides": ("ignored_strides", "layout=sliced,layout_of=v,batch=2"),
    "v_with_k_strides_in_pages": ("ignored_strides", "layout=sliced,layout_of=v,storage=paged"),
    "other_corner": ("causal_alignment", "causal=bottom_right"),
    "no_causal": ("ignored_causal", "causal=top_left"),
    "always_causal": ("causal_added", "causal=none"),
    "strict": ("diagonal_off_by_one", "causal=top_left"),
    "peek": ("diagonal_off_by_one", "causal=bottom_right"),
    "short_left": ("window_off_by_one", "window=9:4"),
    "long_right": ("window_off_by_one", "window=9:4,causal=none"),
    "no_window": ("ignored_window", "window=9:4"),
    "no_chunk": ("ignored_chunk", "chunk=16"),
    "no_mask": ("ignored_mask", "mask=random"),
    "inverted": ("inverted_mask", "mask=random"),
    "mask_added": ("mask_as_bias", "mask=random"),
    "no_scale": ("scale", ""),
    "double_scale": ("scale", ""),
    "squared_scale": ("scale", ""),
    "odd_scale": ("scale", ""),
    "default_scale": ("ignored_scale", "scale=0.3"),
    "no_softcap": ("ignored_softcap", "softcap=2"),
    "no_bias": ("ignored_bias", "bias=1hqk"),
    "early_bias": ("bias_before_scale", "bias=bhqk"),
    "no_alibi": ("ignored_alibi", "alibi=head"),
    "no_sinks": ("ignored_sinks", "sinks=true"),
    "padding": ("padding_keys", ""),
    "dq_padding": ("padding_keys", "values=negative"),
    "last_key": ("lost_keys", ""),
    "key_17": ("lost_keys", ""),
    "partial_tile": ("lost_keys", ""),
    "whole_cache": ("unused_slots", "storage=padded,batch=3"),
    "whole_pages": ("unused_slots", "storage=paged,batch=2"),
    "no_page_table": ("ignored_page_table", "storage=paged,batch=2"),
    "no_rescale": ("missing_dropout_rescale", "dropout=0.2"),
    "no_q_descale": ("missing_descale", "dtype=e4m3,descale=head"),
    "fp8_weights": ("fp8_weights", "dtype=e4m3,values=peaked,kv_len=130,dim=64,descale=amax"),
    "no_v_descale": ("missing_descale", "dtype=e4m3"),
    "nan_rows": ("empty_rows", "mask=rows"),
    "finite_mask": ("empty_rows", "mask=rows"),
    "nan_first_block": ("hidden_first_block", "window=9:4,causal=top_left"),
    "nan_last_split": ("hidden_split", "causal=bottom_right"),
    "no_max": ("maximum", "values=large,dtype=fp32"),
    "max_from_0": ("maximum", "values=negative,dtype=fp32"),
    "lse_sink_overflow": ("maximum", "values=negative,dtype=fp32,sinks=true"),
    "lse_base_2": ("lse_base_2", ""),
    "lse_no_max": ("lse_without_max", ""),
    "lse_unscaled": ("lse_unscaled", ""),
    "lse_plus_1": ("lse_offset", ""),
    "dk_unscaled": ("gradient_factor", ""),
    "first_of_group": ("group_not_summed", "heads=4,kv_heads=2"),
    "backward:no_window": ("ignored_window", "window=9:4"),
    "backward:other_corner": ("causal_alignment", "causal=bottom_right"),
    "backward:no_softcap": ("ignored_softcap", "softcap=2"),
    "backward:no_bias": ("ignored_bias", "bias=bhqk,bias_grad=true"),
    "tf32": ("precision", "dtype=fp32"),
    "fp8": ("precision", "dtype=fp16"),
    "int8": ("precision", "dtype=fp16"),
    "epsilon": ("epsilon", ""),
    "unwritten": ("never_written", ""),
    "unwritten_zeros": ("never_written", ""),
    "first_kv_head": ("misread_kv", "heads=6,kv_heads=3"),
    "k_of_sequence_0": ("misread_k", "batch=2"),
    "k_first_tile": ("misread_k", ""),
    "q_first_head": ("misread_q", "heads=4"),
    "q_with_k_stride": ("misread_q", "layout=sliced,q_len=20,kv_len=20"),
    "v_from_row_0": ("misread_v", "storage=packed,batch=3"),
    "rolled_v": ("misread_v", "causal=top_left"),
    "short_table": ("wrong_page", "storage=paged"),
    "joined": ("joined_sequences", "storage=packed,batch=3,causal=none"),
    "one_row_of_sinks": ("ignored_sinks", "sinks=true"),
    "stale_scratch": ("uninitialised_memory", ""),
    "first_mask": ("misread_mask", "mask=random,batch=2"),
    "first_slope": ("misread_alibi", "alibi=head,heads=4"),
    "last_channel": ("lost_channels", ""),
    "rolled_out": ("misplaced_result", ""),
    "left_by_3": ("wrong_mask", "window=9:4"),
    "peek_2": ("wrong_mask", "causal=top_left"),
    "odd_keys": ("wrong_mask", ""),
    "late_cap": ("softcap_after_mask", "softcap=2,causal=top_left"),
    "cap_after_bias": ("softcap_order", "softcap=2,bias=1hqk"),
    "unscaled_cap": ("softcap_form", "softcap=2"),
    "alibi_sign": ("alibi_factor", "alibi=head"),
    "base_2_bias": ("bias_factor", "bias=1hqk"),
    "stale_acc": ("rescaling", "dim=64"),
    "last_tile": ("lost_keys", "dim=64,kv_len=64"),
    "stale_sum": ("normalisation", ""),
    "undivided": ("normalisation", ""),
    "half_acc": ("half_accumulator", "dtype=fp16,q_len=4,kv_len=700,values=uniform"),
    "lse_only_max": ("lse_sum", ""),
    "backward:no_delta": ("delta", ""),
    "backward:shifted_delta": ("delta", ""),
    "backward:shifted_lse": ("backward_lse", ""),
    "backward:no_p": ("gradient_term", ""),
    "backward:flat_cap": ("score_derivative", "softcap=2"),
    "backward:steep_cap": ("score_derivative", "softcap=2"),
    "backward:short_loop": ("lost_queries", ""),
    "backward:odd_keys": ("wrong_mask", ""),
    "backward:k_of_sequence_0": ("misread_k", "batch=2"),
}
# Faults that no hypothesis describes.
UNLISTED = {
    "noisy_k": "",
    "clamped": "softcap=2",
    "flipped_bias": "bias=1hqk",
    "key_twice": "",
    "lse_rolled": "",
    "zeros": "",
    "added_zeros": "",
    "all_nan": "",
    "last_rows": "",
    "second_head": "heads=4,kv_heads=2",
    "dq_garbage": "",
}


def with_axes(base, axes):
    pairs = dict(pair.split("=") for pair in f"{base},{axes}".split(",") if pair)
    return ",".join(f"{axis}={value}" for axis, value in pairs.items())
