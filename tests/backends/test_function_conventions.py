"""Right functions pass whatever their conventions, and no fault passes as a convention."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from backends import function_kernels as kernels
from backends.function_kernels import core, t
from backends.function_support import assert_statuses, load

import attncheck

CAUSAL = "causal=top_left"
TOP, BOTTOM = "kv_len=14,causal=top_left", "kv_len=14,causal=bottom_right"
GQA = "heads=4,kv_heads=2"
WINDOW = "causal=bottom_right,window=3:0"


def out(*args, **options):
    return core(*args, **options)[0]


def of_rank(rank, function):
    @functools.wraps(function)
    def checked(q, *args, **kwargs):
        assert q.ndim == rank
        return function(q, *args, **kwargs)

    return checked


def sbhd(q, k, v):
    return out(*(x.permute(1, 2, 0, 3) for x in (q, k, v))).permute(2, 0, 1, 3)


def grouped(q, k, v):
    return out(*t(*(x.flatten(2, 3) for x in (q, k, v)))).transpose(1, 2).reshape(q.shape)


@attncheck.backend(dtypes="fp32", dims=16)
def one_head(q, k, v):
    _, dim = q.shape
    return (q @ k.T * dim**-0.5).softmax(1) @ v


def merged_heads(q, k, v, num_heads):
    _, _, _ = q.shape
    return out(*t(*(x.unflatten(2, (num_heads, -1)) for x in (q, k, v)))).transpose(1, 2).flatten(2)


def loop_over_heads(q, k, v):
    return torch.stack([out(q[:, None, h], k[:, None, h], v[:, None, h])[:, 0] for h in range(q.shape[1])], 1)


def overwrites_inputs(q, k, v):
    result = out(q, k, v)
    q.zero_(), k.zero_()
    return result


def narrow(q, k, v, causal):
    assert q.dtype == torch.bfloat16 and q.shape[-1] == 128 and causal and q.shape[2] == k.shape[2]
    return out(q, k, v, True)


def short(q, k, v):
    assert q.shape[1] <= 64
    return out(*t(q, k, v)).transpose(1, 2)


def into_buffers(q, k, v, o, lse):
    for buffer, result in zip((o, lse), core(q, k, v), strict=True):
        buffer.copy_(result.detach())


def either_mask(q, k, v, attn_mask=None, invert=False):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        return out(q, k, v, visible=attn_mask ^ invert)
    return out(q, k, v, bias=attn_mask)


def matrix_mask(q, k, v, mask=None):
    assert mask is None or mask.shape == (q.shape[2], k.shape[2])
    return out(q, k, v, visible=mask)


def full_bias(q, k, v, bias=None):
    return out(q, k, v, bias=None if bias is None else bias.view(*q.shape[:3], k.shape[2]))


def padding(q, k, v, key_padding_mask=None):
    return out(q, k, v, visible=None if key_padding_mask is None else ~key_padding_mask[:, None, None])


def unpadded(q, k, v, causal=False, key_padding_mask=None, extra=0):
    lengths = k.shape[2] if key_padding_mask is None else key_padding_mask.sum(-1)[:, None, None, None] + extra
    last = lengths - 1 - causal * torch.arange(q.shape[2]).flip(0)[:, None]
    return out(
        q,
        k,
        v,
        visible=torch.arange(k.shape[2]) <= last
        if causal or key_padding_mask is None
        else key_padding_mask[:, None, None],
    )


def textbook(query, key, value, mask=None, dropout=None):
    scores = query @ key.transpose(-2, -1) / math.sqrt(query.size(-1))
    p = (scores if mask is None else scores.masked_fill(mask == 0, -1e9)).softmax(-1)
    p = p if dropout is None else dropout(p)
    return p @ value, p


def callers_dropout(q, k, v, dropout_p=0.0, dropout_mask=None):
    p = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
    return (p if dropout_mask is None else p * dropout_mask) @ v / (1 - dropout_p)


def unscaled_dropout(q, k, v, dropout_p=0.0, dropout_mask=None):
    p = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
    return (p * (torch.rand_like(p) >= dropout_p if dropout_mask is None else dropout_mask)) @ v


def with_lse(change):
    def function(q, k, v, causal=False):
        result, lse = core(q, k, v, causal)
        return result, change(lse)

    return function


def one_number(extra, name):
    def function(q, k, v, causal=False, size=None):
        return out(q, k, v, causal, window=(-1 if size is None else int(size) + extra, -1))

    return attncheck.backend(names={"size": name})(function)


def always_capped(q, k, v, softcap):
    scores = softcap * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / softcap)
    return scores.softmax(-1) @ v


def fp8(q, k, v, q_descale=None, k_descale=None, v_descale=None):
    if q_descale is None:
        return out(q, k, v)
    assert q_descale.shape == k.shape[:2]
    descales = [q_descale.repeat_interleave(q.shape[1] // k.shape[1], 1), k_descale, v_descale]
    return out(*(x.float() * d[..., None, None] for x, d in zip((q, k, v), descales, strict=True))).bfloat16()


def sinks_and_slopes(q, k, v, alibi_slopes=None, sinks=None):
    far = (torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]).abs()  # a top-left diagonal
    result, lse = core(q, k, v, bias=None if alibi_slopes is None else -alibi_slopes[..., None, None] * far)
    return result if sinks is None else result * torch.sigmoid(lse - sinks[:, None])[..., None]


# The function, what passes, and what is unsupported.
RIGHT = {
    "bhsd": (kernels.bhsd, f"{TOP};scale=0.3;{GQA};v_dim=8;backward dtype=bf16;kv_len=0;compile ", f"{BOTTOM};lse "),
    "flash": (kernels.flash, f"{BOTTOM};window=2:-1;{WINDOW};softcap=2;lse {BOTTOM},q_len=20", f"{TOP};mask=random"),
    "varlen": (
        kernels.varlen,
        f"lse {BOTTOM};lse storage=packed,lengths=uneven;backward storage=packed",
        "storage=paged",
    ),
    "serving": (kernels.serving, f"storage=packed_paged,{WINDOW};storage=paged,{BOTTOM}", "storage=paged;causal=true"),
    "decode": (kernels.decode, f"storage=paged,q_len=1,kv_len=40,{GQA}", "storage=paged"),
    "cached": (kernels.cached, ";storage=padded;storage=paged", "storage=packed"),
    "apply": (kernels.Tiled.apply, f"backward {BOTTOM};scale=0.3", "dim=8"),
    "function_class": (kernels.Tiled, "backward ", "dim=8"),
    "module_class": (kernels.Layer, f"{BOTTOM};scale=0.3;mask=padding", "bias=bhqk"),
    "module": (kernels.Layer(causal=True), BOTTOM, ""),
    "builtin": (F.scaled_dot_product_attention, f"{TOP};{GQA};mask=rows;bias=b11k;dropout dropout=0.2", BOTTOM),
    "op": (torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, f"lse {TOP};bias=bhqk", BOTTOM),
    "partial": (functools.partial(kernels.flash, causal=True), f"lse {WINDOW}", ""),
    "no_names": (lambda *tensors: out(*tensors), "", CAUSAL),
    "odd_names": (lambda a, b, c, **kwargs: out(a, b, c), "", "scale=0.3"),
    "bhsd_to_bshd": (lambda q, k, v: out(q, k, v).transpose(1, 2), "backward kv_len=5", CAUSAL),
    "merged_output": (lambda q, k, v: out(q, k, v).transpose(1, 2).flatten(2), "backward v_dim=8", CAUSAL),
    "merged_heads": (merged_heads, "kv_len=5", GQA),
    "sbhd": (sbhd, f"backward kv_len=5,{GQA}", CAUSAL),
    "three_axes": (of_rank(3, lambda q, k, v: out(q[None], k[None], v[None])[0]), "backward kv_len=5", GQA),
    "unbatched": (of_rank(3, lambda q, k, v: out(*t(q[None], k[None], v[None]))[0].transpose(0, 1)), "batch=1", ""),
    "one_head": (one_head, "batch=1,heads=1", ""),
    "grouped": (of_rank(5, grouped), f"backward {GQA};kv_len=5", CAUSAL),
    "qkv": (lambda qkv, causal=False: kernels.flash(*qkv.unbind(2), causal=causal), f"backward {CAUSAL}", GQA),
    "loop_over_heads": (loop_over_heads, "", GQA),
    "overwrites_inputs": (overwrites_inputs, "", "backward "),
    "narrow": (narrow, f"dtype=bf16,dim=128,{CAUSAL}", f"{CAUSAL};dtype=bf16,dim=128,{BOTTOM}"),
    "short": (short, "kv_len=5", "q_len=65"),
    "buffers": (into_buffers, "lse kv_len=5", "backward "),
    "dict": (lambda q, k, v: dict(zip(("o", "l"), core(q, k, v), strict=True)), "lse ", CAUSAL),
    "causal_by_default": (lambda q, k, v, causal=True, scale=1.0: out(q, k, v, causal, scale), f";{CAUSAL}", TOP),
    "either_mask": (either_mask, "mask=random;bias=11qk;mask=padding,bias=bhqk;backward bias=bhqk,bias_grad=1", CAUSAL),
    "additive_mask": (lambda q, k, v, mask=None: out(q, k, v, bias=mask), "mask=rows;bias=1h1k", CAUSAL),
    "required_bias": (lambda q, k, v, bias: out(q, k, v, bias=bias + 0), ";bias=bhqk;mask=random", CAUSAL),
    "matrix_mask": (matrix_mask, "mask=prefix", "mask=random;bias=11qk"),
    "full_bias": (full_bias, "bias=b11k", CAUSAL),
    "padding": (padding, "mask=padding", "mask=random"),
    "unpadded": (unpadded, f"mask=padding;{BOTTOM}", f"mask=padding,{BOTTOM}"),
    "textbook": (textbook, "mask=random", "lse ;dropout dropout=0.2;bias=bhqk"),
    "callers_dropout": (callers_dropout, "", "dropout dropout=0.2"),
    "lse_transposed": (with_lse(lambda lse: lse.mT[..., None]), "lse ", TOP),
    "lse_padded": (with_lse(lambda lse: F.pad(lse, (0, -lse.shape[-1] % 256))), "lse ", TOP),
    "lse_dead": (with_lse(lambda lse: lse.nan_to_num(neginf=math.inf)), f"lse {BOTTOM},q_len=20", TOP),
    "statistics": (lambda q, k, v: (out(q, k, v), q.amax(-1), q.sum(-1)), "", "lse "),
    "sliding_window": (one_number(-1, "sliding_window"), WINDOW, "window=3:3"),
    "window_left": (one_number(0, "window_left"), WINDOW, "window=3:3"),
    "local": (lambda q, k, v, window=2**20: out(q, k, v, window=(window, window)), ";window=2:2", "window=2:0"),
    "always_capped": (always_capped, "softcap=2", ""),
    "fp8": (fp8, f"dtype=e4m3;dtype=e4m3,descale=head,{GQA};;backward ", f"{CAUSAL};backward dtype=e4m3"),
    "sinks_and_slopes": (sinks_and_slopes, "alibi=head;backward sinks=true", "alibi=head,kv_len=14"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_function_passes_what_it_can_express(name):
    function, passes, unsupported = RIGHT[name]
    probed = load(function)
    assert "fit" not in probed.conventions()
    assert_statuses(probed, passes=passes, unsupported=unsupported)
    held = load(function, conventions=probed.conventions())
    assert held.conventions() == probed.conventions()
    assert_statuses(held, passes=passes.split(";")[0], unsupported=unsupported)


def round_robin(q, k, v):
    return out(q, *(x.repeat(1, q.shape[1] // k.shape[1], 1, 1) for x in (k, v)))


def wrong_axis(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(2) @ v  # the right axis only for 3-D tensors


def window_off_by_one(q, k, v, causal=False, window_size=(-1, -1)):
    return out(q, k, v, causal, window=(window_size[0] - (window_size[0] > 0), window_size[1]))


def pair_off_by_one(q, k, v, causal=False, window=None):
    left, right = (window[0] + 1, window[1]) if isinstance(window, tuple) else (-1 if window is None else window, -1)
    return out(q, k, v, causal, window=(left, right))


def half_written(q, k, v, out):
    out[:, :, :8] = core(q, k, v)[0][:, :, :8]


FAULTY = {
    "no_scale": (lambda q, k, v: out(q, k, v, scale=1.0), ""),
    "ignored_scale": (lambda q, k, v, scale=None: out(q, k, v), "scale=0.3"),
    "wrong_default_scale": (lambda q, k, v, scale=None: out(q, k, v, scale=scale or 1 / q.shape[-1]), ""),
    "v_as_dim_by_keys": (lambda q, k, v: out(q, k, v.reshape(*v.shape[:2], v.shape[3], -1).mT), ""),
    "reshaped_not_transposed": (lambda q, k, v: out(*t(q, k, v)).reshape(q.shape), ""),
    "first_batch": (lambda q, k, v: out(q, k[:1], v[:1]), ""),
    "wrong_axis": (wrong_axis, ""),
    "round_robin": (round_robin, GQA),
    "ignored_causal": (lambda q, k, v, causal=False: out(q, k, v), CAUSAL),
    "stuck_causal": (lambda q, k, v, causal=False: out(q, k, v, True), ""),
    "inverted_causal": (lambda q, k, v, causal=False: out(q, k, v, not causal), f";{CAUSAL}"),
    "ignored_window": (lambda q, k, v, window_size=(-1, -1): out(q, k, v), "window=3:0"),
    "ignored_number_window": (lambda q, k, v, causal=False, window=None: out(q, k, v, causal), WINDOW),
    "window_off_by_one": (window_off_by_one, WINDOW),
    "pair_off_by_one_beside_a_right_number": (pair_off_by_one, WINDOW),
    "sliding_window_off_by_one": (one_number(0, "sliding_window"), WINDOW),
    "window_left_off_by_one": (one_number(-1, "window_left"), WINDOW),
    "inverted_mask": (lambda q, k, v, mask=None: out(q, k, v, visible=None if mask is None else ~mask), "mask=random"),
    "inverted_boolean_path": (functools.partial(either_mask, invert=True), "mask=random"),
    "ignored_mask": (lambda q, k, v, attn_mask=None: out(q, k, v), "mask=random"),
    "unpadded_off_by_one": (functools.partial(unpadded, extra=1), f"mask=padding,{BOTTOM}"),
    "ignored_bias": (lambda q, k, v, bias=None: out(q, k, v), "bias=bhqk"),
    "ignored_softcap": (lambda q, k, v, softcap=0.0: out(q, k, v), "softcap=2"),
    "ignored_dropout": (lambda q, k, v, dropout_p=0.0: out(q, k, v), "dropout dropout=0.2"),
    "unscaled_dropout_beside_a_mask": (unscaled_dropout, "dropout dropout=0.2"),
    "ignored_return_lse": (lambda q, k, v, return_lse=False: out(q, k, v), "lse "),
    "lse_offset": (with_lse(lambda lse: lse - 1), "lse "),
    "lse_nan_in_dead_rows": (with_lse(lambda lse: lse + 0 * lse), f"lse {BOTTOM},q_len=20"),
    "declared_natural_log": (attncheck.backend(lse_base="e")(with_lse(lambda lse: lse / math.log(2))), "lse "),
    "declared_alignment": (attncheck.backend(causal="bottom_right")(kernels.bhsd), BOTTOM),
    "declared_layout": (attncheck.backend(layout="bshd")(kernels.bhsd), ""),
    "squeezed": (lambda q, k, v: out(q, k, v).squeeze(0), "batch=1"),
    "half_written": (half_written, ""),
    "nonzero_dead_rows": (textbook, "mask=rows"),
    "nan": (lambda q, k, v: out(q, k, v) * math.nan, ""),
}


@pytest.mark.parametrize("name", FAULTY)
def test_fault_is_not_taken_for_a_convention(name):
    function, fails = FAULTY[name]
    assert_statuses(load(function), fails=fails)


def test_function_that_fits_nothing_gets_the_layout_whose_shapes_it_accepts():
    backend = load(lambda q, k, v: 3 * out(*t(q, k, v)).transpose(1, 2).flip(0))
    assert backend.conventions()["layout"] == "bshd"
    assert "fits no known convention" in backend.notes()[0]


def test_an_lse_without_the_sink_is_accepted_unless_it_is_declared_to_count():
    def attention(q, k, v, sinks=None):
        scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
        lse = scores.logsumexp(-1)
        total = lse if sinks is None else lse.logaddexp(sinks[:, None])
        return ((scores - total[..., None]).exp() @ v.float()).to(q.dtype), lse

    backend = load(attention)
    assert_statuses(backend, passes="sinks=true;lse sinks=true")
    assert "leaves the sink out" in backend.notes()[0]
    assert_statuses(load(attncheck.backend(sink_in_lse=True)(attention)), fails="lse sinks=true")


def test_base_2_lse_is_accepted_and_announced_first():
    backend = load(with_lse(lambda lse: lse / math.log(2)))
    assert_statuses(backend, passes="lse ")
    assert "base 2" in backend.notes()[0]


@pytest.mark.parametrize(("extra", "seen", "other"), [(-1, "W keys", "left"), (0, "W + 1 keys", "keys")])
def test_ambiguous_window_count_is_announced_with_the_declaration_that_fails_it(extra, seen, other):
    function = one_number(extra, "window")
    backend = load(function)
    assert_statuses(backend, passes=WINDOW)
    assert seen in backend.notes()[0] and f'window="{other}"' in backend.notes()[0]
    assert_statuses(load(attncheck.backend(names={"size": "window"}, window=other)(function)), fails=WINDOW)


def test_no_declaration_is_offered_for_dead_rows_if_the_others_are_wrong_too():
    def clamped(q, k, v, causal=False):
        return core(q, k, v, causal, top_left=q.shape[2] > k.shape[2])[0]

    assert not any("dead_output" in note for note in load(clamped).notes())


def test_nonzero_dead_rows_pass_once_declared_as_the_note_says():
    assert any('dead_output="any"' in note for note in load(textbook).notes())
    assert_statuses(load(attncheck.backend(dead_output="any")(textbook)), passes="mask=rows")


def test_sinks_that_widen_the_weights_are_tested_only_in_float32():
    def plain(q, k, v, sinks=None):
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5
        if sinks is not None:
            scores = scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks[:, None, None])
        return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1) if sinks is None else scores.exp(), v)

    assert_statuses(
        load(plain), passes="dtype=fp32,sinks=true;dtype=bf16", unsupported="dtype=bf16,kv_len=1,sinks=true"
    )


def test_keys_that_are_named_as_a_cache_may_be_decoded_by_one_query():
    def step(q, key_cache, value_cache):
        return core(q, key_cache, value_cache, q.shape[2] > 1, top_left=True)[0]

    assert_statuses(load(step), passes=f"q_len=1,{BOTTOM}")


@pytest.mark.parametrize("decodes", [True, False])
def test_a_cache_whose_one_query_sees_every_key_is_aligned_bottom_right(decodes):
    @attncheck.backend(layout="bhsd")
    def attention(q, k, v, kv_lens=None, causal=False):
        seen = torch.arange(k.shape[2]) < (k.shape[2] if kv_lens is None else kv_lens.view(-1, 1, 1, 1))
        if causal and not (decodes and q.shape[2] == 1):
            seen = seen & torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(q, k, v, seen.expand(*q.shape[:3], -1))

    backend = load(attention)
    assert backend.conventions()["causal"] == ("bottom_right" if decodes else "top_left")
    assert_statuses(backend, **{"passes": f"q_len=1,{BOTTOM}", "fails": BOTTOM} if decodes else {"passes": TOP})


def test_a_required_mask_with_fewer_axes_is_found():
    def of_keys(q, k, v, attention_mask):
        return F.scaled_dot_product_attention(q, k, v, attention_mask[:, None, None, :])

    def of_pairs(q, k, v, allowed):
        _, _ = allowed.shape
        return F.scaled_dot_product_attention(q, k, v, allowed)

    assert_statuses(load(of_keys), passes="kv_len=14; mask=padding", unsupported="mask=leading")
    assert_statuses(load(of_pairs), passes="kv_len=14; mask=leading", unsupported="mask=padding")


@pytest.mark.parametrize(("hides_keys", "status"), [(True, "unsupported"), (False, "fails")])
def test_a_padding_mask_may_hide_queries_beside_the_keys_but_not_in_their_place(hides_keys, status):
    def attention(q, k, v, key_padding_mask=None):
        if key_padding_mask is None:
            return F.scaled_dot_product_attention(q, k, v)
        mask = key_padding_mask[:, None, None, :] if hides_keys else None
        return F.scaled_dot_product_attention(q, k, v, mask) * key_padding_mask[:, None, :, None]

    assert_statuses(load(attention), passes="", **{status: "mask=padding"})


@pytest.mark.parametrize(("left", "status"), [(None, "unsupported"), (0, "fails"), (1, "passes")])
def test_a_transformers_window_is_left_out_only_if_it_has_no_effect(left, status):
    def attention(module, query, key, value, attention_mask, sliding_window=None):
        window = (-1, -1) if left is None or sliding_window is None else (sliding_window - left, 0)
        return out(query, key, value, window=window).transpose(1, 2), None

    assert_statuses(load(attention), **{status: "window=3:0"})


def test_sinks_with_more_axes_are_left_untested():
    def attention(q, k, v, sink=None):
        return out(q, k, v) + (0 if sink is None else sink.size(1))

    assert_statuses(backend := load(attention), passes="", unsupported="sinks=true")
    assert any("sink is not one logit for each head" in note for note in backend.notes())
