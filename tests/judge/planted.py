"""Runs transformers models under each attention implementation, and with bugs planted in one layer.

As a script it prints the figures of docs/your-model.md, a row for each model, dtype and implementation:

    python tests/judge/planted.py [--models smollm2 gemma2 gpt-oss] [--dtypes bf16 fp32] [--tokens 96]
"""

import argparse
import inspect
import re
import sys
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.masking_utils import eager_mask

import attncheck
from attncheck.judge.command import JudgeOptions, judge_files
from attncheck.judge.diffing.command import CaptureDiff

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TINY = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": 0}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**TINY),
    "gemma2": lambda: transformers.Gemma2Config(
        **TINY, sliding_window=12, query_pre_attn_scalar=12, attn_logit_softcapping=5.0
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(**TINY, sliding_window=12, num_local_experts=4, num_experts_per_tok=2),
}
# Those that transformers runs on a CPU. It refuses softcap and sinks in SDPA, and sinks in FlexAttention on a CPU.
IMPLEMENTATIONS = {
    "llama": ("eager", "sdpa", "flex_attention", "flash_attention_2", "registered"),
    "smollm2": ("eager", "sdpa", "flex_attention", "flash_attention_2", "registered"),
    "gemma2": ("eager", "flex_attention", "flash_attention_2", "registered"),
    "gpt-oss": ("eager", "flash_attention_2", "registered"),
}
WITHOUT_BACKWARD = ("flex_attention",)  # on a CPU


def attend(q, k, v, scale, hidden=None, bias=None, softcap=None, sinks=None):
    """Attention on (batch, head, sequence, dim) in float32. A query that sees no key gives 0."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores if bias is None else scores + bias
    scores = scores if hidden is None else scores.masked_fill(hidden, -torch.inf)
    sinks = scores.new_full(q.shape[1:2], -1e30) if sinks is None else sinks.float()
    weights = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return (weights @ v).to(q.dtype)


def registered(module, query, key, value, attention_mask, scaling, softcap=None, s_aux=None, **_):
    return attend(query, key, value, scaling, None, attention_mask, softcap, s_aux).transpose(1, 2), None


transformers.AttentionInterface.register("registered", registered)
transformers.AttentionMaskInterface.register("registered", eager_mask)


def flash_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None):
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    left, right = (torch.inf if side < 0 else side for side in window_size)
    hidden = (ahead > (0 if causal else right)) | (-ahead > left)
    return attend(*(x.transpose(1, 2) for x in (q, k, v)), softmax_scale, hidden, None, softcap, s_aux).transpose(1, 2)


def flash_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None
):
    offsets = cu_seqlens_q, cu_seqlens_k, cu_seqlens_k
    parts = (x[None].tensor_split(at[1:-1].tolist(), 1) for x, at in zip((q, k, v), offsets, strict=True))
    options = 0.0, softmax_scale, causal, window_size, softcap, s_aux
    return torch.cat([flash_func(*one, *options)[0] for one in zip(*parts, strict=True)])


@contextmanager
def using(model, implementation):
    """Selects an implementation. transformers' own flash path runs, on a stand-in for the kernels that need a GPU."""
    kernels = flash_func, flash_varlen_func, None, flash_utils._pad_input, flash_utils._unpad_input
    with patch.object(flash_utils, "_lazy_imports", lambda *args, **kwargs: kernels):
        model.config._attn_implementation = implementation
        yield


def load(name, dtype):
    torch.manual_seed(0)
    if name == "smollm2":
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).eval()
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), attn_implementation="eager")
    return model.to(dtype).eval()


def prompts(name, tokens):
    """Returns two sequences and their mask. The second is padded on the left."""
    if name == "smollm2":
        texts = [inspect.getdoc(argparse), inspect.getdoc(textwrap.TextWrapper)]
        ids = torch.tensor([x[:tokens] for x in transformers.AutoTokenizer.from_pretrained(SMOLLM2)(texts).input_ids])
    else:
        ids = torch.randint(1, 128, (2, tokens), generator=torch.Generator().manual_seed(1))
    return ids, (torch.arange(tokens) >= torch.tensor([[0], [tokens // 4]])).long()


def generate(model, ids, mask, folder, **options):
    """Captures a prefill and two steps of decoding. The new tokens are fixed, so that rounding cannot choose others."""
    fixed = {"prefix_allowed_tokens_fn": lambda batch, sofar: [int(ids[0, len(sofar) % 7])]}
    with attncheck.capture(folder):
        model.generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False, pad_token_id=0, **fixed | options)
    return folder


def train(model, ids, folder):
    """Captures a forward pass and, if the implementation has one, a backward pass."""
    backward = model.config._attn_implementation not in WITHOUT_BACKWARD
    with torch.set_grad_enabled(backward), attncheck.capture(folder, gradients=backward):
        loss = model(ids, labels=ids, use_cache=False).loss
        if backward:
            loss.backward()
    model.zero_grad()
    return folder


def _round_robin(inner, module, q, k, v, *args, **kwargs):
    order = torch.arange(q.shape[1]).view(-1, k.shape[1]).T.flatten()
    if kwargs.get("s_aux") is not None:
        kwargs["s_aux"] = kwargs["s_aux"][order]
    return inner(module, q[:, order], k, v, *args, **kwargs)[0][:, :, order.argsort()], None


def _wrong_scale(inner, *args, scaling, **kwargs):
    return inner(*args, scaling=scaling * 1.25, **kwargs)


def _stale_last_value(inner, module, q, k, v, *args, **kwargs):
    return inner(module, q, k, torch.cat([v[:, :, :-1], v[:, :, -2:-1]], 2), *args, **kwargs)


def _halved_dk(inner, module, q, k, v, *args, **kwargs):
    return inner(module, q, k / 2 + k.detach() / 2, v, *args, **kwargs)


def _in_the_kernel(bug):
    @contextmanager
    def planted(model, layer):
        name, registry = model.config._attn_implementation, transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        inner = registry.get(name) or sys.modules[type(layer).__module__].eager_attention_forward

        def attention(module, *args, **kwargs):
            return bug(inner, module, *args, **kwargs) if module is layer else inner(module, *args, **kwargs)

        with patch.dict(registry._local_mapping, {name: attention}):
            yield

    return planted


def _swapped_channels(model, layer):
    return layer.k_proj.register_forward_hook(lambda module, args, k: k.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))


# Each bug, with the reason that `diff` must give and a word of its text. `judge` sees only those of the kernel.
BUGS = {
    "heads grouped round-robin": (_in_the_kernel(_round_robin), "the kernel", "out"),
    "the kernel's scale 25% too large": (_in_the_kernel(_wrong_scale), "the kernel", "out"),
    "a stale last row of V": (_in_the_kernel(_stale_last_value), "the kernel", "out"),
    "dK halved": (_in_the_kernel(_halved_dk), "the kernel", "dk"),
    "the scale argument 2% too large": (
        lambda model, layer: patch.object(layer, "scaling", layer.scaling * 1.02),
        "an argument",
        "scale",
    ),
    "K's channels swapped before the call": (_swapped_channels, "an input", "k"),
}


def judged(folder):
    """Returns the lines of `attncheck judge` for each call, and the rest of what it prints."""
    shown = []
    judge_files(JudgeOptions(folder, device="cpu"), shown.append)
    return shown[:-1], shown[-1]


def compared(a, b):
    comparison = CaptureDiff(a, b, torch.device("cpu"))
    return comparison.first_difference(), max(comparison.drift.steepest, comparison.backward_drift.steepest)


def missed(model, ids, bug, clean, folder):
    """Plants a bug in a middle layer, and returns what `judge` and `diff` against `clean` get wrong about it."""
    index = len(model.model.layers) * 17 // 30
    name, (plant, reason, word) = f"model.layers.{index}.self_attn", BUGS[bug]
    with plant(model, model.get_submodule(name)):
        train(model, ids, folder)
    failed = [line.split()[1].partition("-")[2] for line in judged(folder)[0] if not line.startswith("PASS")]
    wrong = [] if failed == ([name] if reason == "the kernel" else []) else [f"judge: {failed}"]
    found, _ = compared(clean, folder)
    if not found or not found[0].endswith(name) or found[1].reason != reason or not found[1].text.startswith(word):
        wrong.append(f"diff: {found}")
    return wrong


def bugs_for(implementation):
    return [bug for bug in BUGS if bug != "dK halved" or implementation not in WITHOUT_BACKWARD]


def survey(name, dtype, tokens, scratch):
    """Prints a row for each implementation. Every `diff` is against the eager one."""
    model, (ids, mask) = load(name, DTYPES[dtype]), prompts(name, tokens)
    for implementation in IMPLEMENTATIONS[name]:
        own, eager = scratch / implementation, scratch / "eager"
        with using(model, implementation):
            folders = generate(model, ids, mask, own / "generate"), train(model, ids[:1], own / "train")
            bugs = bugs_for(implementation)
            misses = {bug: missed(model, ids[:1], bug, eager / "train", own / str(n)) for n, bug in enumerate(bugs)}
        lines = [line for folder in folders for line in judged(folder)[0]]
        differences, growths = zip(*(compared(eager / folder.name, folder) for folder in folders), strict=True)
        alarms = [line for line in lines if not line.startswith("PASS")] + list(filter(None, differences))
        sigmas = max(float(match[1]) for line in lines if (match := re.search(r"worst (\S+) sigma", line)))
        row = [name, dtype, implementation, len(lines), len(alarms), f"{sigmas:.2f}"]
        row += [f"{max(growths):.1f}", f"{sum(not m for m in misses.values())} of {len(bugs)}"]
        print("|", " | ".join(map(str, row)), "|", flush=True)
        for problem in (*alarms, *(f"{bug}: {wrong}" for bug, wrong in misses.items() if wrong)):
            print("   ", str(problem)[:400], file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["smollm2", "gemma2", "gpt-oss"], choices=IMPLEMENTATIONS)
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "fp32"], choices=DTYPES)
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()
    # With dynamic shapes, torch 2.13 generates C++ for FlexAttention that does not compile.
    torch._dynamo.config.automatic_dynamic_shapes, torch._dynamo.config.recompile_limit = False, 64
    print("| Model | Dtype | Attention | Calls | False alarms | Worst σ | Steepest growth | Bugs found |")
    for name in args.models:
        for dtype in args.dtypes:
            torch.compiler.reset()
            with tempfile.TemporaryDirectory() as scratch:
                survey(name, dtype, args.tokens, Path(scratch))


if __name__ == "__main__":
    main()
