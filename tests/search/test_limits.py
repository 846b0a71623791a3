"""Which planted faults are limits that a kernel may fairly have, and how far each limit reaches."""

import pytest
from search.planted import GRID, LIMITS, QUICK, Planted, found, run, some

from attncheck.cases import Case, Selector
from attncheck.cases.config import Work
from attncheck.cases.fair import FAIR_CLASSES
from attncheck.results.model import Result
from attncheck.search.engine import Search
from attncheck.search.limits import Domain, Limit, limit_findings


@pytest.mark.parametrize(
    ("holds", "expected"),
    [
        (lambda c: c.kv_len % 64, ("limit", "kv_len%64!=0")),
        (lambda c: c.kv_len % 64 and c.causal == "none", ("limit", "kv_len%64!=0,causal=none")),
        (lambda c: c.kv_len % 64 == 1, ("bug", "kv_len%64==1")),
        (lambda c: c.kv_len % 64 and c.dtype == "fp16", ("bug", "dtype=fp16,kv_len%64!=0")),
        (lambda c: c.kv_len % 64 and c.kv_len > 64, ("bug", "kv_len%64!=0,kv_len>64")),
        (lambda c: True, ("bug", "")),
    ],
)
def test_only_the_whole_of_a_class_is_a_limit_and_a_users_grid_gets_no_results(holds, expected):
    report = run(Planted("dense", {"fault": holds}), GRID, deep=False)
    assert found(report) == [expected] and report.findings[0].isolated
    assert len(report.results) == len(GRID)


def test_an_option_that_never_works_is_a_bug_and_one_that_needs_a_causal_mask_a_limit():
    assert found(run(Planted("dense", {"w": lambda c: c.windowed}))) == [("bug", "window!=none")]
    needs_causal = Planted("dense", {"w": lambda c: c.windowed and c.causal == "none"})
    assert found(run(needs_causal)) == [("limit", "window!=none,causal=none")]


@pytest.mark.parametrize(("wrong", "kind"), [(lambda c: True, "limit"), (lambda c: c.dtype == "bf16", "bug")])
def test_a_class_whose_samples_are_refused_is_judged_by_the_cases_that_get_through(wrong, kind):
    unequal = some(lambda c, queries, keys: queries != keys)
    backend = Planted("varlen", {"offsets": lambda c: unequal(c) and wrong(c)}, refuses="q_len!=kv_len")
    grid = {
        Case(dtype, 3, length, length, 2, dim=64, storage="packed", lengths=lengths): Work(("forward",))
        for dtype in ("fp16", "bf16")
        for length in (20, 70)
        for lengths in ("full", "uneven")
    }
    ((found_kind, selector),) = found(run(backend, grid, deep=False))
    assert found_kind == kind and (kind == "bug" or selector == "queries!=keys")


def test_a_limit_inside_a_wider_one_is_not_printed_too():
    witness = Result("b", "", "forward", "fail")
    classes = {fair.text: fair for fair in FAIR_CLASSES}
    (finding,) = limit_findings(
        "b", [Limit(classes[text], text, witness) for text in ("queries>keys", "queries!=keys")]
    )
    assert (finding.selector, finding.words) == ("queries!=keys", "unequal lengths")


@pytest.mark.parametrize("wrong", ["anywhere|rows", "rows"])
def test_holes_that_are_misread_are_no_second_limit_on_rows_without_keys(wrong):
    backend = Planted("dense", {"holes": Selector(f"list_holes={wrong}").matches})
    listed = {"index_lists": "shared", "topk": 32}
    grid = {
        case.replace(**listed, list_holes=kind): GRID[case] for case in GRID for kind in ("end", "anywhere", "rows")
    }
    search = Search(backend)
    domain = Domain(search, Case("fp16", 2, 128, 128, 2, dim=64, **listed), grid)
    domain.examine(grid)
    assert [limit.text for limit in domain.limits] == [f"list_holes={wrong}"]


@pytest.mark.parametrize(
    ("wrong", "limits"),
    [
        ("kv_heads>1", ["shared_kv=true,kv_heads>1"]),
        ("layout=sliced,layout_of=all|k|kv", ["shared_kv=true,layout=sliced|sbhd,layout_of=all|kv|k|v"]),
        ("layout=sliced,layout_of=all|q", []),
    ],
)
def test_a_latent_kernels_limits_are_known_before_its_cases_are_chosen(wrong, limits):
    backend = Planted("dense", {"latent": Selector(wrong).matches}, refuses="shared_kv=false")
    domain = Domain(Search(backend), Case("fp16", 2, 8, 128, 16, 1, dim=64, shared_kv=True), QUICK)
    domain.survey()
    assert [limit.text for limit in domain.limits] == limits


def test_strides_that_are_refused_do_not_widen_a_limit():
    backend = Planted("dense", {"last": lambda c: c.layout == "strided"}, refuses="layout=sliced|bshd|bhsd")
    assert found(run(backend)) == [("limit", "layout=strided")]


def test_shared_k_and_v_may_be_limited_to_one_head():
    grid = {case.replace(shared_kv=True, kv_heads=n): work for case, work in GRID.items() for n in (1, 2)}
    backend = Planted("dense", {"latent": lambda c: c.shared_kv and c.kv_heads > 1})
    assert found(run(backend, grid, deep=False)) == [("limit", "shared_kv=true,kv_heads>1")]


def test_a_limit_of_one_mode_widens_where_it_shows_in_the_other():
    def padding(case):  # a causal mask hides the padding unless there are few queries
        return case.kv_len % 64 and (case.causal == "none" or case.q_len < 4)

    assert found(run(Planted("dense", {"padding": padding}))) == [("limit", "kv_len%64!=0")]


def test_rows_without_keys_are_a_limit_though_whole_tiles_of_them_are_right():
    faults = {"empty": some(lambda c, q, k: q > k and (q - k) % 16)}
    by_cause = {
        cause: [kind for kind, _ in found(run(Planted("paged", faults, causes=frozenset([cause])), seconds=2))]
        for cause in ("empty_rows", "scale")
    }
    assert by_cause["empty_rows"] == ["limit"] and "bug" in by_cause["scale"]


@pytest.mark.parametrize(
    ("cause", "expected"), [("empty_rows", ["limit"]), ("ignored_softcap", ["bug", "limit"])], ids=["same", "another"]
)
def test_a_limit_of_some_rows_without_keys_takes_in_others_of_the_same_cause(cause, expected):
    def above(case):
        return case.causal != "none" and case.q_len > case.kv_len

    faults = {"above": above, "masked": lambda c: c.mask == "rows" and c.softcap > 0}
    backend = Planted("masked", faults, named=lambda case: "empty_rows" if above(case) else cause)
    changes = ({"causal": "bottom_right"}, {"mask": "rows"}, {"mask": "rows", "softcap": 4}, {"softcap": 4})
    grid = {case.replace(**change): work for case, work in GRID.items() for change in changes}
    findings = found(run(backend, grid, deep=False))
    assert [kind for kind, _ in findings] == expected
    assert (findings[-1][1] == "empty_rows=true") == (expected == ["limit"])


MASKED = {
    case.replace(mask=mask): work for case, work in GRID.items() for mask in ("none", "random", "padding", "rows")
}


@pytest.mark.parametrize(
    ("holds", "expected"),
    [
        (lambda c: c.mask == "padding" and c.q_len > 1, [("limit", "mask=padding,q_len>1")]),
        (lambda c: c.mask == "padding" and c.kv_len > 40, ["bug"]),
        (lambda c: c.mask != "none", ["bug"]),
    ],
)
def test_a_mask_that_is_never_broadcast_rightly_is_a_limit(holds, expected):
    findings = found(run(Planted("masked", {"fault": holds}), MASKED, deep=False))
    assert expected in (findings, [kind for kind, _ in findings])


def test_rows_without_keys_are_a_limit_though_another_fault_spoils_the_control():
    faults = {"empty": lambda c: c.mask == "rows", "padding": lambda c: c.mask == "padding" and c.kv_len > 33}
    backend = Planted("masked", faults, named=lambda c: "empty_rows" if c.mask == "rows" else "")
    backend.causes = frozenset(["empty_rows"])
    assert ("limit", "empty_rows=true,mask!=none") in found(run(backend, MASKED, deep=False))


@pytest.mark.parametrize(("cause", "expected"), [("ignored_mask", ["bug"]), ("empty_rows", ["bug", "limit"])])
def test_an_ignored_mask_is_no_limit_of_rows_without_keys_besides(cause, expected):
    faults = {"ignored": lambda c: c.mask != "none"}
    backend = Planted("masked", faults, named=lambda c: cause if c.mask == "rows" else "ignored_mask")
    backend.causes = frozenset(["empty_rows"])
    assert [kind for kind, _ in found(run(backend, MASKED, deep=False))] == expected


def test_a_page_size_is_a_limit_though_a_single_page_is_right():
    faults = {"pages": lambda c: c.page_size & (c.page_size - 1) and c.kv_len > c.page_size}
    grid = {Case.parse("dtype=fp16,causal=bottom_right,storage=packed_paged,page_size=48"): Work(("forward",))}
    assert [kind for kind, _ in found(run(Planted("paged", faults), grid, deep=False))] == ["limit"]


def test_a_wrong_default_scale_hides_no_limit():
    backend = Planted("dense", {"default": lambda c: c.scale is None, "grouped": LIMITS["groups"]["grouped"]})
    assert found(run(backend)) == [("bug", "scale==default"), ("limit", "group>1")]


def test_a_crash_past_2_to_the_31_is_a_limit_of_a_kernel_that_is_wrong_everywhere():
    backend = Planted("dense", LIMITS["offsets"] | {"all": lambda c: True}, {"offsets": "crash"})
    assert found(run(backend)) == [("bug", ""), ("limit", "layout=huge_batch|huge_seq|huge_head")]


@pytest.mark.parametrize("text", ["list_invalid=past", "list_order=repeats", "list_holes=anywhere|rows"])
def test_a_convention_of_index_lists_is_a_limit(text):
    grid = {Case.parse(f"dtype=fp16,dim=64,index_lists=shared,topk=8,{text.partition('|')[0]}"): Work(("forward",))}
    assert found(run(Planted("dense", {"lists": Selector(text).matches}), grid, deep=False)) == [("limit", text)]
