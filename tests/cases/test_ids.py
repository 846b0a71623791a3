import contextlib
import dataclasses
import pickle
import random

import pytest

from attncheck.cases import Case, Selector
from attncheck.cases.axes import AXES, DEFAULTS
from attncheck.cases.readers import Choice
from attncheck.errors import UsageError

NUMBERS = {
    **dict.fromkeys(("batch", "q_len", "kv_len", "chunk", "splits", "rope_dim"), (0, 1, 2, 63, 128)),
    **dict.fromkeys(("heads", "kv_heads", "page_size", "topk", "list_block"), (1, 2, 16)),
    **dict.fromkeys(("dim", "v_dim"), (1, 32, 64)),
    **dict.fromkeys(("bias_inf", "bias_grad", "sinks", "deterministic", "shared_kv", "append"), (False, True)),
    "window": ((-1, -1), (0, 0), (64, -1), (-1, 7)),
    "scale": (None, 0.0, 1.0, -0.1, 1 / 3, 1e-20, 1e22),
    "softcap": (0.0, 30.0, 0.5),
    "dropout": (0.0, 1e-6, 0.1),
    "ranks": (2, 4, 7),
    "seed": (0, 1, 2**63 - 1),
}
READERS = {name: axis.read for name, axis in AXES.items()}
VALUES = {axis: reader.words if isinstance(reader, Choice) else NUMBERS[axis] for axis, reader in READERS.items()}


def random_cases(count, seed=0):
    rng, cases = random.Random(seed), []
    while len(cases) < count:
        with contextlib.suppress(UsageError):
            cases.append(
                Case(**{axis: rng.choice(VALUES[axis]) for axis in rng.sample(list(AXES), rng.randint(0, 14))})
            )
    return cases


def test_defaults_never_change():
    """Ids leave them out, so a change would alter what every stored id means."""
    assert list(DEFAULTS) == list(AXES)
    assert " ".join(f"{axis}={value}" for axis, value in DEFAULTS.items()) == (
        "dtype=fp32 batch=1 q_len=128 kv_len=128 heads=1 kv_heads=0 dim=32 v_dim=0 causal=none window=(-1, -1) chunk=0"
        " mask=none scale=None bias=none bias_dtype=input bias_layout=contiguous bias_inf=False bias_grad=False"
        " alibi=none softcap=0.0 sinks=False storage=dense lengths=ragged page_size=16 pages=shuffled cache=none"
        " descale=tensor quantize=none layout=contiguous do_layout=contiguous values=normal dropout=0.0"
        " deterministic=False splits=0 seed=0 tree=none score_mod=none shared_kv=False index_lists=none topk=16"
        " list_block=1 list_order=shuffled list_holes=end list_invalid=negative append=False rope=none rope_dim=0"
        " partition=none ranks=4 layout_of=all"
    )
    assert Case().id == "dtype=fp32,q_len=128,kv_len=128,dim=32"


def test_an_id_names_its_case_and_no_other():
    cases, rng = random_cases(1000), random.Random(0)
    for case in cases:
        pairs = case.id.split(",")
        rng.shuffle(pairs)
        parsed = Case.parse(" , ".join(pairs))
        assert (parsed, parsed.id, hash(parsed)) == (case, case.id, hash(case))
        assert Selector(case.id).matches(case)
    assert len({case.id for case in cases}) == len({dataclasses.astuple(case) for case in cases})


def test_every_way_to_make_a_case_agrees():
    for case in random_cases(200, seed=1):
        parsed = Case.parse(case.id)
        assert parsed.logical.logical == case.logical
        assert pickle.loads(pickle.dumps({parsed: 1})) == {case: 1}
        changed = parsed.replace(seed=5, dtype=case.dtype)
        assert (changed, changed.id) == (expected := dataclasses.replace(case, seed=5), expected.id)
    with pytest.raises(TypeError, match="head_dim"):
        Case().replace(head_dim=64)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Case.parse("dim=64").dim = 8


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("\ufeffDTYPE = torch.bfloat16, head_dim=64.0,\r\n", Case("bf16", dim=64)),
        ("dtype=half,seqlen_q=1,seqlen_k=4_096,is_causal=lower-right", Case("fp16", 1, 1, 4096, causal="bottom_right")),
        ("causal=True", Case(causal="top_left")),
        ("window_left=64", Case(window=(64, -1))),
        ("window_size_right=0,window_left=none", Case(window=(-1, 0))),
        ("page_size=64,lengths=full,bias_grad=true,descale=head", Case()),
        ("heads=4,kv_heads=4,v_dim=32,scale=-0.0", Case(heads=4, scale=0.0)),
    ],
)
def test_ids_as_people_type_them(typed, expected):
    assert Case.parse(typed).id == expected.id


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected key=value"),
        ("dim=64,head_dim=64", "dim is given twice"),
        ("window=1:1,window_left=2", "either window"),
        ("head_dimm=64", "did you mean 'dim'"),
        ("hs=64", "unknown axis 'hs'"),
        ("dtype=bf61", "did you mean 'bf16'"),
        ("q_len=1,causal=true", "top_left or bottom_right"),
        ("storage=padded,causal=true", "top_left or bottom_right"),
        ("window=64", "both sides"),
        ("dim=64.5", "whole number"),
        ("scale=nan", "finite"),
        ("dropout=1", r"\[0, 1\)"),
        ("heads=4,kv_heads=3", "must divide"),
        ("q_len=1000000,kv_len=1000000,mask=random", "the limit is 4,294,967,296"),
        ("storage=paged,page_size=2000000000", "the limit is 4,294,967,296"),
    ],
)
def test_bad_ids_name_the_cause(text, message):
    with pytest.raises(UsageError, match=message):
        Case.parse(text)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("", lambda c: True),
        ("kv_len%64!=0", lambda c: c.kv_len % 64 != 0),
        (" q_len == kv_len , head_dim <= 32 ", lambda c: c.q_len == c.kv_len and c.dim <= 32),
        ("dtype=BF16|half;group>1,dim>0", lambda c: c.dtype in ("bf16", "fp16") or c.heads > c.kv_heads),
        ("dtype!='fp32'|e4m3", lambda c: c.dtype not in ("fp32", "e4m3")),
        ("causal=true", lambda c: c.causal != "none"),
        ("bias=true;alibi=yes", lambda c: c.bias != "none" or c.alibi != "none"),
        ("causal=no,sinks=on", lambda c: c.causal == "none" and c.sinks),
        ("scale<1e-3", lambda c: c.scale is not None and c.scale < 0.001),
        ("scale=default", lambda c: c.scale is None),
        ("window=64:-1", lambda c: c.window == (64, -1)),
        ("window_left=none,window_right>=0", lambda c: c.window[0] == -1 and c.window[1] >= 0),
        ("Square=false,scores>0", lambda c: not c.square and c.scores > 0),
    ],
)
def test_selectors_mean_what_they_say(text, holds):
    cases = random_cases(300)
    chosen = list(filter(Selector(text).matches, cases))
    assert chosen
    assert chosen == list(filter(holds, cases))


def test_random_selectors_agree_with_python():
    rng, cases = random.Random(0), random_cases(100)
    sizes = ["batch", "q_len", "kv_len", "heads", "kv_heads", "dim", "group", "window_left"]

    def clause():
        if rng.random() < 0.4:
            axis, op = rng.choice(["dtype", "storage", "layout", "values"]), rng.choice(["=", "!="])
            words = rng.sample(VALUES[axis], rng.randint(1, 3))
            return f"{axis}{op}{'|'.join(words)}", f"c.{axis} {'in' if op == '=' else 'not in'} {words}"
        left, op = rng.choice(sizes) + rng.choice(["", "%2", "%64"]), rng.choice(["==", "!=", "<", "<=", ">", ">="])
        right = rng.choice([*sizes, "1", "2", "63", "128"])
        return f"{left}{op}{right}", f"c.{left} {op} {'c.' * (right in sizes)}{right}"

    dividing = 0
    for _ in range(300):
        tree = [[clause() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))]
        text = ";".join(",".join(ours for ours, _ in clauses) for clauses in tree)
        holds = eval("lambda c: " + " or ".join(" and ".join(python for _, python in clauses) for clauses in tree))
        chosen = list(filter(Selector(text).matches, cases))
        assert chosen == list(filter(holds, cases)), text
        dividing += 0 < len(chosen) < len(cases)
    assert dividing > 150  # most of them keep some cases and drop others


def test_all_of_is_the_intersection():
    texts = ["dim=1;dim=64", "", "dtype=fp32;batch=2;", "q_len>1"]
    cases = random_cases(300)
    expected = [case for case in cases if all(Selector(text).matches(case) for text in texts)]
    assert list(filter(Selector.all_of(texts).matches, cases)) == expected != []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dim", "expected a comparison"),
        ("kvlenn>1", "did you mean 'kv_len'"),
        ("dtype>fp16", "not a number"),
        ("dim%0=0", "divide by 0"),
        ("dim>none", "dim: expected a number"),
        ("dim<1|2", "takes one value"),
        ("dim<=64 and dtype=fp16", "with , for 'and'"),
        ("dim=64 dtype=fp16", "with , for 'and'"),
        ("dtype=fp16,bf16", r"dtype=fp16\|bf16, got 'bf16'"),
        ("seqlen>1", "give q_len and kv_len"),
        ("__import__('os').getcwd()==1", "expected a comparison"),
        ("dim=1," * 5000, "longer than the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_selectors_name_the_cause(text, message):
    with pytest.raises(UsageError, match=message):
        Selector(text)


def test_only_usage_errors_leave_the_parsers():
    rng, cases = random.Random(0), random_cases(50)
    pieces = [*",;|=<>!%:-_.'\" \n\0\ud800٣²(", "==", "%7", "1e999", "1e30", "nan", "-1", "0", "9" * 5000, "1_", "true"]
    pieces += ["none", "a.py:f", "x.pt", "window_left", "group", "square", *AXES]
    accepted = {Case.parse: 0, Selector: 0}
    for _ in range(2000):
        tokens = [t for pair in rng.choice(cases).id.split(",") for t in (*pair.partition("="), ",")][:-1]
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(tokens))
            tokens[at : at + rng.randint(0, 1)] = [rng.choice(pieces)]
        for parse in accepted:
            try:
                parsed = parse("".join(tokens))
            except UsageError:
                continue
            accepted[parse] += 1
            assert Case.parse(parsed.id) == parsed if parse is not Selector else parsed.matches(cases[0]) in (0, 1)
    assert min(accepted.values()) > 20
