"""False alarms on a real model's activations.

    pip install transformers
    python benchmarks/real_activations.py [--tokens 256] [--layer-step 1] [--keep FOLDER]

It captures prefill and one decode step on ordinary and on repetitive text, in three dtypes. Every layer is then
judged by the default rule for the model's own SDPA output and for textbook variants, with gradients. All of these are
correct, so any failure is a false alarm; `--keep` saves those as files for `attncheck judge`.
"""

import argparse
import inspect
import math
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import attncheck
from attncheck.inputs import Outputs
from attncheck.judge import save_call
from attncheck.judge.judgement import Judge, on_device
from attncheck.judge.mistakes import read
from attncheck.judge.saved import load_call

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
TEXTS = {"ordinary": inspect.getdoc(argparse) + inspect.getdoc(textwrap.TextWrapper), "repetitive": "the " * 4096}


def sdpa(q, k, v, hidden, scale):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=~hidden, scale=scale)


def eager(q, k, v, hidden, scale):
    return (q @ k.mT * scale).masked_fill(hidden, -math.inf).softmax(-1) @ v


def eager_float32_softmax(q, k, v, hidden, scale):
    """As transformers has it, with a finite mask."""
    scores = q @ k.mT * scale + hidden.to(q.dtype) * torch.finfo(q.dtype).min
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def eager_prescaled(q, k, v, hidden, scale):
    root = math.sqrt(scale)
    return ((q * root) @ (k * root).mT).masked_fill(hidden, -math.inf).softmax(-1) @ v


VARIANTS = (sdpa, eager, eager_float32_softmax, eager_prescaled)


def run_variant(variant, problem):
    inputs = [x.clone().requires_grad_() for x in (problem.q, problem.k, problem.v)]
    q, k, v = (x.transpose(1, 2) for x in inputs)
    k, v = (x.repeat_interleave(problem.group, 1) for x in (k, v))
    hidden = torch.ones(problem.shape[2:], dtype=torch.bool, device=q.device).triu(1) & (problem.causal != "none")
    out = variant(q, k, v, hidden, problem.softmax_scale).transpose(1, 2)
    return Outputs(out.detach(), None, *torch.autograd.grad(out, inputs, problem.do))


def judge_layer(file, device):
    """(variant, finding) for the captured output and for each variant."""
    saved = load_call(file)
    out = saved.outputs["out"]
    do = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
    reading = read(on_device(saved.arguments | {"out": out, "do": do}, device))
    judge = Judge(reading, explain=False)
    yield "captured", judge.judgement(file.stem, reading.outputs())
    for variant in VARIANTS:
        yield variant.__name__, judge.judgement(file.stem, run_variant(variant, reading.problem))


@torch.no_grad()
def capture_phases(model, tokens, folder):
    with attncheck.capture(folder / "prefill"):
        cache = model(tokens[:, :-1], use_cache=True).past_key_values
    with attncheck.capture(folder / "decode"):
        model(tokens[:, -1:], past_key_values=cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--layer-step", type=int, default=1, help="judge every n-th layer")
    parser.add_argument("--dtypes", nargs="+", default=list(DTYPES), choices=DTYPES)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--keep", type=Path, help="a folder for the false alarms")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    judgements = defaultdict(list)  # (dtype, variant) to (ok, worst σ, whether a warning was given)
    for dtype in args.dtypes:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[dtype], attn_implementation="sdpa")
        model.to(args.device).eval()
        for kind, text in TEXTS.items():
            tokens = tokenizer(text, return_tensors="pt").input_ids[:, : args.tokens + 1].to(args.device)
            with tempfile.TemporaryDirectory() as scratch:
                capture_phases(model, tokens, Path(scratch))
                for phase in ("prefill", "decode"):
                    for file in sorted(Path(scratch, phase).glob("*.safetensors"))[:: args.layer_step]:
                        for variant, found in judge_layer(file, torch.device(args.device)):
                            sigmas = max(
                                math.inf if m.sigmas is None else m.sigmas for m in found.verdict.measurements.values()
                            )
                            judgements[dtype, variant].append((found.ok, sigmas, bool(found.warnings)))
                            label = f"{dtype}-{kind}-{phase}-{variant}-{file.stem}"
                            if not found.ok:
                                print(f"false alarm: {label}: {found.verdict.reason}", flush=True)
                            if not found.ok and args.keep:
                                save_call(args.keep / f"{label}.safetensors", found.expected.problem, found.got)

    print(f"{args.model}, {args.tokens} tokens, {args.device}, torch {torch.__version__}\n")
    print("| Dtype | Attention | Judged runs | False alarms | Empty passes | Worst σ |\n|---|---|---|---|---|---|")
    for (dtype, variant), rows in judgements.items():
        oks, sigmas, warned = zip(*rows, strict=True)
        print(f"| {dtype} | {variant} | {len(rows)} | {oks.count(False)} | {sum(warned)} | {max(sigmas):.2f} |")


if __name__ == "__main__":
    main()
