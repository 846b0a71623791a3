"""The problems whose budget is pinned. Each term of the budget decides a visible share of σ in one of them.

`python benchmarks/budget_mutants.py` names the terms for which that is not so. Add a problem here for each.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Pin:
    case: str
    precision: str = "fused"
    exponents: dict[str, int] = field(default_factory=dict)  # an input to the power of two that it is multiplied by
    gradients: bool = True

    @property
    def id(self):
        scaled = [f"{name}*2^{exponent}" for name, exponent in self.exponents.items()]
        return " ".join([self.case, self.precision, *scaled, *([] if self.gradients else ["forward"])])


SMALL = "q_len=9,kv_len=21,heads=2,dim=16"
GROUPED = "batch=2,q_len=9,kv_len=21,heads=4,kv_heads=2,dim=16"
LEARNED = "bias=1hqk,bias_grad=true,sinks=true"

PINS = [
    # Each dtype and class, with all seven tensors.
    Pin(f"dtype=fp32,{GROUPED},{LEARNED}"),
    Pin(f"dtype=fp16,{GROUPED},{LEARNED},causal=bottom_right"),
    Pin(f"dtype=bf16,{GROUPED},{LEARNED},v_dim=8", "eager"),
    Pin(f"dtype=e4m3,{GROUPED},descale=head"),
    Pin(f"dtype=e5m2,{SMALL},values=peaked"),
    Pin(f"dtype=bf16,{SMALL},quantize=e4m3"),
    Pin(f"dtype=fp32,{SMALL}", "eager"),
    # Each extra, and those that a coarser rounding outweighs.
    Pin(f"dtype=bf16,{SMALL},softcap=5", "eager+fast_tanh"),
    Pin(f"dtype=fp32,{SMALL}", "fused+half_lse"),
    Pin(f"dtype=fp32,{SMALL}", "fused+tf32"),
    Pin(f"dtype=fp16,{SMALL}", "fused+fp8"),
    Pin(f"dtype=fp16,{GROUPED},values=outliers", "fused+int8_scores"),
    Pin(f"dtype=fp16,{SMALL},softcap=5,values=normal3", "fused+fast_tanh"),
    Pin(f"dtype=bf16,{SMALL}", "fused+half_splits"),
    Pin("dtype=bf16,q_len=70,kv_len=170,heads=4,kv_heads=1,dim=16", "fused+half_grads"),
    Pin(f"dtype=bf16,{SMALL}", "fused+half_sum"),
    Pin(f"dtype=bf16,{SMALL}", "fused+half_lse"),
    Pin(f"dtype=bf16,{SMALL}", "fused+half_dots"),
    Pin("dtype=bf16,q_len=3,kv_len=300,dim=16", "fused+half_acc"),
    Pin("dtype=bf16,q_len=3,kv_len=600,dim=16,values=uniform", "fused+half_acc", gradients=False),
    # Score modifiers, alone and together.
    Pin(f"dtype=fp32,{SMALL},softcap=30"),
    Pin(f"dtype=fp32,{SMALL},softcap=2,values=normal3"),
    Pin(f"dtype=bf16,{SMALL},softcap=2,values=normal3", "eager"),
    Pin("dtype=fp32,q_len=5,kv_len=300,heads=4,dim=16,alibi=head"),
    Pin(f"dtype=bf16,{GROUPED},alibi=batch,causal=top_left", "eager"),
    Pin(f"dtype=fp32,{GROUPED},{LEARNED},softcap=5,alibi=head"),
    Pin(f"dtype=fp16,{GROUPED},{LEARNED},softcap=5,alibi=batch,bias_inf=true", "eager"),
    # Masks, lengths, rows without keys, and dropout.
    Pin("dtype=fp32,q_len=21,kv_len=9,heads=2,dim=16,causal=bottom_right,sinks=true"),
    Pin(f"dtype=bf16,{GROUPED},window=3:1,mask=rows,scale=-0.3"),
    Pin("dtype=fp16,batch=4,q_len=9,kv_len=21,dim=16,storage=packed,lengths=empty,chunk=8"),
    Pin(f"dtype=bf16,{GROUPED},storage=paged,cache=int4"),
    Pin(f"dtype=fp32,{SMALL},dropout=0.5,{LEARNED}"),
    Pin(f"dtype=fp16,{SMALL},dropout=0.5,values=normal3"),
    Pin(f"dtype=fp16,{SMALL},scale=0"),
    Pin("dtype=fp32,q_len=3,kv_len=0,heads=4,dim=16,sinks=true"),
    # Shared K and V, index lists, RoPE inside the kernel, and a score function.
    Pin(f"dtype=bf16,{GROUPED},v_dim=8,shared_kv=true"),
    Pin(f"dtype=bf16,{GROUPED},index_lists=kv_head,topk=6,list_order=repeats,list_holes=rows", "eager"),
    Pin(f"dtype=bf16,{GROUPED},storage=padded,lengths=extend,append=true,rope=halves,rope_dim=8,values=uniform"),
    Pin(f"dtype=fp16,{SMALL},storage=padded,lengths=full,append=true,rope=interleaved", "fused", {"q": -22, "k": 12}),
    Pin(f"dtype=fp32,{SMALL},score_mod=bent,values=normal3"),
    Pin(f"dtype=fp32,{SMALL},score_mod=bent,softcap=9,values=normal3", "fused+fast_tanh"),
    # Rows that nearly repeat, and errors of one sign.
    Pin(f"dtype=bf16,{GROUPED},values=repeated,bias=b11k,bias_grad=true,sinks=true"),
    Pin(f"dtype=fp32,{SMALL},values=repeated"),
    Pin(f"dtype=fp32,{SMALL},scale=0.0015"),
    Pin(f"dtype=bf16,{GROUPED},values=uniform", "eager"),
    Pin(f"dtype=fp16,{SMALL},values=sink"),
    # Underflow.
    Pin(f"dtype=fp16,{SMALL},{LEARNED},values=normal3"),
    Pin(f"dtype=fp16,{SMALL},{LEARNED}", "eager", {"do": -20}),
    Pin(f"dtype=fp16,{SMALL},values=rising", "fused", {"v": -16}),
    Pin(f"dtype=fp16,{GROUPED},values=rising,do_layout=broadcast"),
    Pin(f"dtype=fp16,{SMALL},scale=3", "fused", {"do": -16, "q": -2}),
    Pin("dtype=fp16,batch=8,q_len=1,kv_len=1,heads=8,dim=64,values=outliers", "fused+fp8", gradients=False),
    Pin(f"dtype=e4m3,{SMALL},values=normal3"),
    Pin(f"dtype=e5m2,{SMALL},values=normal3,scale=1"),
    Pin("dtype=fp16,q_len=2,kv_len=20000,dim=16", "eager"),
    Pin("dtype=e4m3,q_len=2,kv_len=20000,dim=16"),
    # Scores so uncertain that rows have no bound.
    Pin(f"dtype=bf16,{GROUPED},{LEARNED},values=large", "eager"),
    # Sequences so long that repeated rows are counted in a sample.
    Pin("dtype=bf16,q_len=1000,kv_len=4500,dim=2,window=300:0", gradients=False),
    Pin("dtype=bf16,q_len=1,kv_len=70000,dim=2", gradients=False),
    Pin("dtype=bf16,q_len=4200,kv_len=4200,dim=2,window=30:0", gradients=False),
]
