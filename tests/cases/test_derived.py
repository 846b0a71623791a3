import random
import re
from pathlib import Path

import pytest

from attncheck import ref
from attncheck.cases import Case, Selector
from attncheck.cases.fair import FAIR_CLASSES
from attncheck.cases.lengths import sequence_lengths
from attncheck.errors import UsageError
from attncheck.inputs import build_problem

RAGGED = Case.parse("batch=3,q_len=70,kv_len=90,storage=packed")


def test_empty_rows_is_exact_for_geometry_and_never_misses_a_masks():
    rng, seen = random.Random(0), set()
    for _ in range(1500):
        axes = {
            "batch": 3,
            "heads": 3,
            "dim": 1,
            "q_len": rng.choice([1, 2, 7, 50]),
            "kv_len": rng.choice([1, 3, 7, 50]),
            "causal": rng.choice(["none", "top_left", "bottom_right"]),
            "window": rng.choice([(-1, -1), (-1, -1), (2, 0), (0, 3), (-1, 4)]),
            "chunk": rng.choice([0, 0, 4]),
            "tree": rng.choice(["none"] * 4 + ["random"]),
            "storage": rng.choice(["dense", "padded", "packed"]),
            "lengths": rng.choice(["ragged", "empty", "extend"]),
            "mask": rng.choice(["none"] * 4 + "random scattered padding leading rows prefix documents dilated".split()),  # noqa: SIM905
            "bias": rng.choice(["none"] * 3 + ["bhqk"]),
            "bias_inf": True,
            "index_lists": rng.choice(["none"] * 3 + ["shared"]),
            "list_holes": rng.choice(["end", "anywhere", "rows"]),
            "list_order": rng.choice(["shuffled", "repeats", "future"]),
            "list_block": rng.choice([1, 4]),
        }
        if case := Case().changed(axes):
            problem = build_problem(case)
            truly = bool((~ref.rows_with_keys(problem) & problem.used_queries()[:, None]).any())
            said = Selector("empty_rows=true").matches(case)
            assert said == truly or (said and (case.mask != "none" or case.bias_inf or case.index_lists != "none")), (
                case
            )
            seen.add((said, truly))
    assert len(seen) == 3


def test_window_hides_agrees_with_the_references_mask():
    rng, seen = random.Random(0), set()
    for _ in range(400):
        axes = {
            "batch": 2,
            "dim": 1,
            "q_len": rng.randint(1, 7),
            "kv_len": rng.randint(1, 7),
            "causal": rng.choice(["none", "top_left", "bottom_right"]),
            "window": (rng.randint(-1, 7), rng.randint(-1, 7)),
            "storage": rng.choice(["dense", "padded", "packed"]),
            "lengths": rng.choice(["ragged", "empty", "extend"]),
        }
        if case := Case().changed(axes):
            visible = [ref.visibility(build_problem(each)) for each in (case, case.replace(window=(-1, -1)))]
            truly = not visible[0].equal(visible[1])
            assert Selector("window_hides=true").matches(case) == truly, case
            seen.add(truly)
    assert seen == {False, True}


def test_clauses_on_queries_and_keys_hold_for_one_sequence():
    (queries, keys), other = next(
        (p, o) for p in sequence_lengths(RAGGED) for o in sequence_lengths(RAGGED) if p[1] < o[1]
    )
    assert Selector(f"queries={queries},keys={keys},ragged=true").matches(RAGGED)
    assert not Selector(f"keys={keys},keys={other[1]}").matches(RAGGED)
    assert not Selector(f"kv_len={keys}").matches(RAGGED)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("(kv_len-q_len)%16==4", True),
        ("( q_len - kv_len ) % 16 == 12", True),
        ("kv_len-q_len>20", False),
        ("q-len=70", True),
        ("kv_len%page_size==10", True),
        ("kv_len%chunk==0", False),
    ],
)
def test_differences_and_remainders(text, holds):
    assert Selector(text).matches(RAGGED) == holds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_len-q_len%64==1", "needs brackets"),
        ("kv_len-dtype>1", "dtype is not a number"),
        ("(kv_len-qq_len)%2==0", "unknown axis 'qq_len'"),
        ("kv_len%page==0", "unknown axis 'page'|not a number"),
    ],
)
def test_bad_arithmetic_is_explained(text, message):
    with pytest.raises(UsageError, match=message):
        Selector(text)


def test_each_fair_class_has_samples_inside_it_a_way_out_and_a_row_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/contract.md").read_text(encoding="utf-8")
    bases = [
        Case.parse(f"batch=2,heads=2,{more}") for more in ("dim=64", "causal=bottom_right,storage=paged,lengths=full")
    ]
    for fair in FAIR_CLASSES:
        own = [base.replace(index_lists="shared") for base in bases] if "list_" in fair.text else bases
        samples = filter(None, (base.changed(changes) for base in own for changes in fair.changes(base)))
        inside = list(filter(fair.selector.matches, samples))
        assert inside, fair.text
        assert fair.text == "dtype=fp16" or not any(fair.selector.matches(c.replace(**fair.leave(c))) for c in inside)
        assert re.search(rf"(?m)^\| `{fair.family}` \|", page), fair.family
