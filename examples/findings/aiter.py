"""Faults in the Triton kernels of amd-aiter 0.1.7.post2.dev18, run without ROCm. Each control comes first."""

import importlib
import importlib.util
import sys

import torch
import triton_shims
from common import DEVICE, error, grad_errors, ints, main, qkv, reference


def load(name):
    return importlib.import_module(f"aiter.ops.triton.{name}")


triton_shims.allow_amd_kernels()
# The package's `__init__` builds ROCm extensions, so it is left empty. gfx950 has tables of tile sizes.
sys.modules["aiter"] = importlib.util.module_from_spec(importlib.util.find_spec("aiter"))
load("utils._triton.arch_info").get_arch = lambda: "gfx950"
mha, v3, unified_attention = load("mha"), load("mha_v3"), load("unified_attention").unified_attention
load("_triton_kernels.flash_attn_triton_amd.utils").get_arch = lambda: "gfx950"
triton_shims.allow_cpu()
PAGE = 16


def decode(q, k, v, keys=None, causal=False, **options):
    return v3.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=ints(*[keys or k.shape[1]] * len(q)), causal=causal, **options
    )


def unified(q, k, v, keys=None, left=-1, softcap=0.0):
    """One causal sequence, whose pages are in order."""
    queries, keys, out = q.shape[1], keys or k.shape[1], torch.empty(q.shape, dtype=q.dtype, device=DEVICE)
    pages = [x.view(-1, PAGE, *x.shape[2:]) for x in (k, v)]
    sizes = ints(0, queries), queries, ints(keys), keys
    table = ints(*range(len(pages[0])))[None]
    unified_attention(q[0], *pages, out[0], *sizes, 0.125, True, (left, 0), table, softcap, None, None, None)
    return out


def shifted(q, k, logit):
    """Adds `logit` to every score, which leaves the answer as it is."""
    with torch.no_grad():
        q[..., 0], k[..., 0] = 16, logit * q.shape[-1] ** 0.5 / 16


def mha_do_strides():
    """The backward of mha reads dO with the strides of the output when it computes delta."""
    x = qkv(1, 48, 48, 2, 64, grad=True)
    do = torch.randn_like(x[0])
    for name, each in (("contiguous", do), ("permuted", do.transpose(1, 2).contiguous().transpose(1, 2))):
        print(f"{name} dO:", grad_errors(mha.flash_attn_func(*x), reference(*x), x, each))


def mha_backward_dim():
    """The backward's launch swaps the padded and the real head size, so only powers of two compile."""
    for dim in (64, 40):
        x = qkv(1, 48, 48, 2, dim, grad=True)
        print(f"dim {dim}:", grad_errors(mha.flash_attn_func(*x), reference(*x), x))


def mha_padded_gradients():
    """The head size is padded to a multiple of 8, and the gradients are returned with the padding."""
    for dim in (64, 63):
        x = qkv(1, 48, 48, 2, dim, grad=True)
        print(f"dim {dim}:", grad_errors(mha.flash_attn_func(*x), reference(*x), x))


def padding_in_dq():
    """Padding keys get the weight exp(0 - LSE) in the dQ loop, which overflows if every score is low."""
    for name, library in (("mha", mha), ("mha_v3", v3)):
        for logit in (0, -16):
            x = qkv(1, 48, 48, 2, 64, grad=True)
            shifted(*x[:2], logit)
            print(f"{name}, scores near {logit}:", grad_errors(library.flash_attn_func(*x), reference(*x), x))


def mha_dropout():
    """The forward's masked tiles reuse the random numbers of its first tiles, and the backward does not."""
    for keys in (64, 80):
        x = qkv(1, 16, keys, 2, 64, grad=True)
        out, signed = mha.flash_attn_func(*x, dropout_p=0.2, return_attn_probs=True)
        keep = signed.detach() > 0
        want = reference(*x, keep=keep / 0.8)
        repeats = torch.equal(keep[..., :16], keep[..., -16:])
        print(f"{keys} keys: out", error(out, want), grad_errors(out, want, x), "| the mask repeats:", repeats)


def mha_float32_causal():
    """On Hopper the causal float32 backward is miscompiled. The control is a run with DISABLE_PTXAS_OPT=1."""
    for queries in (17, 16):
        x = qkv(1, queries, 511, 1, 32, dtype=torch.float32, grad=True)
        print(f"{queries} queries:", grad_errors(mha.flash_attn_func(*x, causal=True), reference(*x, causal=True), x))


def mha_short_values():
    """K and V of unequal length are accepted."""
    q, k, v = qkv(1, 16, 48, 2, 64)
    print("a result of shape", tuple(mha.flash_attn_func(q, k, v[:, :25]).shape))


def v3_window():
    """The backward of mha_v3 ignores the window."""
    for left in (-1, 7):
        x = qkv(1, 64, 64, 1, 64, grad=True)
        out = v3.flash_attn_func(*x, causal=True, window_size=(left, min(left, 0)))
        want = reference(*x, causal=True, left=left)
        print(f"left {left}: out", error(out, want), grad_errors(out, want, x))


def v3_open_right_window():
    """With a left window, a right window of -1 is taken as a bound."""
    q, k, v = qkv(1, 64, 64, 1, 64)
    for right in (64, -1):
        print(
            f"window (20, {right}):",
            error(v3.flash_attn_func(q, k, v, window_size=(20, right)), reference(q, k, v, left=20)),
        )


def v3_fp8_underflow():
    """dS is rounded to e4m3 without a scale, so it underflows where dO is small or the keys are many."""
    x = qkv(1, 16, 1024, 1, 64, dtype=torch.float8_e4m3fn)
    wide = [each.float().requires_grad_() for each in x]
    out = reference(*wide)
    lse = (wide[0][0, :, 0] @ wide[1][0, :, 0].T / 8).logsumexp(-1).detach()[None, None]
    do, ones = torch.randn_like(wide[0]), torch.ones(1, 1, device=DEVICE)
    options = *[None] * 9, 0.125, False, -1, -1, 0.0, False, 0, ones, ones, ones  # the last three are descales
    for gain in (32, 1, 1 / 32):  # gradients are linear in dO, so the relative error should not move
        got = v3.flash_attn_3.bwd(gain * do, *x, out.detach().float(), lse, *options)[1]
        (want,) = torch.autograd.grad(out, wide[1], gain * do.double(), retain_graph=True)
        print(f"dO times {gain}: relative error of dK {(got - want).norm() / want.norm():.3g}")


def decode_reads_past_the_cache():
    """The load masks leave out the tile's start, so the last tile reads whatever follows the cache."""
    q, k, v = qkv(1, 1, 128, 2, 64)
    want = reference(q, k[:, :70], v[:, :70])
    for fill in (0.0, torch.nan):
        v[:, 70:] = fill
        print(f"{fill} after the end of V:", error(decode(q, k[:, :70], v[:, :70]), want))


def decode_open_right_window():
    """With a left window, a right window of -1 is taken as a bound, which hides the query's own key."""
    q, k, v = qkv(1, 4, 64, 2, 64)
    for right in (0, -1):
        out = decode(q, k, v, causal=True, window_size=(7, right))
        print(f"causal, window (7, {right}):", error(out, reference(q, k, v, causal=True, left=7)))


def decode_page_stride():
    """A page is taken to start at page size times the token stride, whatever its own stride is."""
    q, k, v = qkv(1, 1, 128, 2, 64)
    pages = [x.view(2, 64, 2, 64) for x in (k, v)]
    head_major = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in pages]
    for name, each in (("token-major", pages), ("head-major", head_major)):
        print(f"{name} pages:", error(decode(q, *each, keys=128, page_table=ints(0, 1)[None]), reference(q, k, v)))


def decode_many_queries():
    """The reduction has one block for each query on a grid axis that CUDA limits to 65,535."""
    for queries in (65535, 65537) if DEVICE == "cuda" else ():
        q, k, v = qkv(1, queries, 4, 1, 64)
        print(f"{queries} queries:", error(decode(q, k, v), reference(q, k, v)))


def decode_offsets_overflow():
    """Offsets are 32-bit, so a batch entry that starts 2^31 elements in is out of reach."""
    q, k, v = qkv(3, 1, 64, 2, 64)
    for stride in (2**20, 2**30) if DEVICE == "cuda" else ():
        far = torch.empty_strided(k.shape, (stride, *k.stride()[1:]), dtype=k.dtype, device=DEVICE).copy_(k)
        print(f"batch stride {stride}:", error(decode(q, far, v), reference(q, k, v)))


def unified_softcap():
    """Softcap is (e^x - e^-x) / (e^x + e^-x), which is NaN once a score is 89 times the cap."""
    for logit in (-128, -256):
        q, k, v = qkv(1, 4, 32, 1, 64)
        shifted(q, k, logit)
        want = reference(q, k, v, causal=True, softcap=2.0)
        print(f"scores near {logit}, cap 2:", error(unified(q, k, v, softcap=2.0), want))


def unified_rows_without_keys():
    """A query that sees no key divides by a sum of 0, if it shares its tile with one that sees some."""
    for queries in (16, 20):
        q, k, v = qkv(1, queries, 16, 1, 64)
        out, want = unified(q, k, v), reference(q, k, v, causal=True)
        print(f"{queries} queries, 16 keys:", error(out, want), "| rows with keys:", error(out[:, -16:], want[:, -16:]))


def unified_masked_first_tile():
    """A tile that a row cannot see sets the row's running maximum to 0, so that low scores underflow."""
    for logit in (0, -128):
        q, k, v = qkv(1, 4, 80, 1, 64)
        shifted(q, k, logit)
        want = reference(q, k[:, :65], v[:, :65], causal=True, left=0)
        print(f"scores near {logit}:", error(unified(q, k, v, keys=65, left=0), want))


def unified_q_stride():
    """The stride of Q's last axis is taken to be 1, and not checked."""
    q, k, v = qkv(1, 4, 32, 1, 64)
    for name, each in (("contiguous", q), ("strided", q.repeat_interleave(2, -1)[..., ::2])):
        print(f"{name} Q:", error(unified(each, k, v), reference(q, k, v, causal=True)))


def unified_unused_slots():
    """Where a tile is a page, as in decoding, V is loaded without a mask: NaN in unused slots reaches the output."""
    for queries in (4, 1):
        q, k, v = qkv(1, queries, 32, 1, 64)
        v[:, 20:] = torch.nan
        want = reference(q, k[:, :20], v[:, :20], causal=True)
        print(f"{queries} queries:", error(unified(q, k, v, keys=20), want))


if __name__ == "__main__":
    main(
        *(mha_do_strides, mha_backward_dim, mha_padded_gradients, mha_dropout, mha_float32_causal, mha_short_values),
        *(padding_in_dq, v3_window, v3_open_right_window, v3_fp8_underflow),
        *(decode_reads_past_the_cache, decode_open_right_window, decode_page_stride, decode_many_queries),
        *(unified_softcap, unified_rows_without_keys, unified_masked_first_tile, unified_q_stride),
        unified_unused_slots,
        fatal=(decode_offsets_overflow,),
    )
