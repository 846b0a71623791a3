"""Config files as people type them, their limits, and the page that documents them."""

import codecs
import json
import random
import re
from pathlib import Path

import pytest

from attncheck import files
from attncheck.cases import Case, Selector, config, grid
from attncheck.cases.axes import AXES, WINDOW_SIDES
from attncheck.cases.case import MAX_ELEMENTS
from attncheck.cases.checks import CHECKS
from attncheck.cases.config import Work, load_suite, shipped_names
from attncheck.cases.readers import Choice
from attncheck.cases.selector import DERIVED, MAX_LENGTH
from attncheck.errors import UsageError

TOML = """checks = ["forward"]
[[grid]]
dtype = ["fp16", "bf16"]
q_len = [1, 113]
dim = [64]
causal = ["none", "bottom_right"]
window = ["64:0"]
scale = [0.001]
"""
YAML = """checks: forward
grid:
  - dtype: [half, BF16]
    seqlen_q: [1, 113]
    head_dim: 64
    causal: [no, bottom-right]
    window: 64:0
    scale: 1e-3
"""
CLEAN = {
    Case(dtype, q_len=q_len, dim=64, causal=causal, window=(64, 0), scale=0.001): Work(("forward",))
    for dtype in ("fp16", "bf16")
    for q_len in (1, 113)
    for causal in ("none", "bottom_right")
}
PAGE = (Path(__file__).parents[1] / "docs" / "configs.md").read_text()


@pytest.fixture
def load(tmp_path):
    def load(text, name="suite.toml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_suite(tmp_path / name)

    return load


@pytest.mark.parametrize(("text", "name"), [(TOML, "a.toml"), (YAML, "a.yaml"), (YAML, "a.YML")], ids=["t", "y", "Y"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends(load, text, name, encoding, newline):
    assert list(load(text.replace("\n", newline).encode(encoding), name).cases.items()) == list(CLEAN.items())


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        *(('"bf16"', f'"{word}"') for word in ("BF16", "bfloat16", "torch.bfloat16", " bf16 ")),
        ('"fp16"', '"half"'),
        ('["forward"]', '"Forward"'),
        ("[[grid]]", "[grid]"),
        ("[64]", "64"),
        ("[64]", '["64", 64.0]'),
        ("q_len", "seqlen_q"),
        ("dim", "head_dim"),
        ("dtype", "DTYPES"),
        ('"none"', "false"),
        ("[1, 113]", "{ min = 1, max = 113, step = 112 }"),
        *(('["64:0"]', window) for window in ("[64, 0]", "[[64, 0]]", '"(64, 0)"', "[64.0, 0]")),
        ('window = ["64:0"]', "window_right = 0\nwindow_left = [64]"),
        ('window = ["64:0"]', '"window_left, window_right" = [64, 0]'),
        ("[0.001]", '"1e-3"'),
    ],
)
def test_other_spellings_give_the_clean_file_s_cases(load, clean, typed):
    assert list(load(TOML.replace(clean, typed)).cases.items()) == list(CLEAN.items())


@pytest.mark.parametrize("strategy", grid.STRATEGIES)
def test_the_sides_of_a_window_are_axes_of_their_own(strategy):
    suite = load_suite({"grid": {"strategy": strategy, "window_left": [-1, 8], "window_right": ["none", 0], "dim": 8}})
    assert {case.window for case in suite.cases} == {(-1, -1), (-1, 0), (8, -1), (8, 0)}


@pytest.mark.parametrize("strategy", grid.STRATEGIES)
def test_the_order_of_keys_does_not_change_the_cases(strategy):
    pairs = [("strategy", strategy), ("dim", [8, 16]), ("batch", [1, 2]), ("q_len,kv_len", [[1, 2], [3, 3]])]
    pairs += [("window_left", [1, 2]), ("window_right", [3, 4])]
    shuffled = (dict(random.Random(seed).sample(pairs, len(pairs))) for seed in range(4))
    assert len({tuple(load_suite({"grid": table}).cases) for table in shuffled}) == 1


@pytest.mark.parametrize(
    ("clean", "typed", "message"),
    [
        ("dim", "head_dimm", "grid 1: unknown axis 'head_dimm'; did you mean 'dim'"),
        ("dim = [64]", 'stratgy = "random"', "did you mean 'strategy'"),
        ("dim = [64]", 'strategy = "pair-wise"', "did you mean 'pairwise'"),
        ("dim = [64]", "count = 5", "count needs"),
        ("dim = [64]", 'backends = "sdpa-math"', "backends belongs at the top"),
        ("dim = [64]", "dim = 64\nhead_dim = 8", "dim is given twice"),
        ("dim = [64]", "window_left = 3", "either window"),
        ("dim = [64]", "page_size = 64", "page_size has no effect without paged storage"),
        ("dim = [64]", "heads = 3\nkv_heads = 2", "holds no case: kv_heads must divide heads"),
        ("dim = [64]", 'where = "dim>64"', "none matches dim>64"),
        ("dim = [64]", '"dim,v_dim" = [[1, 2], [3]]', "each entry needs 2 values"),
        ("[64]", "[]", "dim: the list is empty"),
        ("[64]", "true", "dim: expected a whole number"),
        ("[64]", "{ min = 9, max = 8 }", "min <= max"),
        ("[64]", "[64", "line 6"),
        ("[64]", "\xa064", r"not valid TOML: .*line 5.*dim = \\xa064"),
        ('"bf16"', '"bf61"', "dtype: unknown value 'bf61'; did you mean 'bf16'"),
        ('"bottom_right"', "true", "causal: true is ambiguous .* top_left or bottom_right"),
        ('["64:0"]', "64", "window: expected both sides"),
        ('"forward"', '"foward"', "checks: unknown check 'foward'; did you mean 'forward'"),
        ("checks", "chekcs", "unknown key 'chekcs'; did you mean 'checks'"),
        ("checks", 'check = "lse"\nchecks', "checks is given twice"),
        ("checks", "seqlen_q = 1\nchecks", r"seqlen_q belongs in a \[\[grid\]\]"),
        ("checks", 'select = "dimm=1"\nchecks', "select: .*did you mean 'dim'"),
        ("checks", 'include = "quik"\nchecks', "did you mean 'quick'"),
        ("checks", 'include = "suite.toml"\nchecks', "includes itself"),
        ("checks", 'known = "\\u0000"\nchecks', "known: expected text"),
        (TOML, "", "holds no case"),
    ],
    ids=lambda text: text[:24],
)
def test_errors_name_the_file_the_key_and_the_nearest_name(load, clean, typed, message):
    with pytest.raises(UsageError, match=rf"suite\.toml: .*{message}"):
        load(TOML.replace(clean, typed)).cases  # noqa: B018


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"description: caf\xe9", "line 1 is not UTF-8"),
        (codecs.BOM_UTF8 + b"- dim", "top level"),
        ("grid:\n\tdim: 8", r"line 2.*'\\tdim: 8'"),
        ("grid:\n  dim: 8\n  dim: 16", "'dim' is repeated"),
        ("grid:\n  dim:", "dim: expected a whole number"),
    ],
)
def test_bad_yaml(load, text, message):
    with pytest.raises(UsageError, match=rf"a\.yaml: .*{message}"):
        load(text, "a.yaml")


def test_yaml_anchors_and_typed_arguments(load):
    suite = load(
        "backends:\nargs: {tile: 64, eps: 1e-3, fused: no, name: '64', mode: fast, sizes: [1, 2]}\n"
        "grid:\n  - &base {dim: 8, heads: 2}\n  - {<<: *base, dim: 16}",
        "a.yaml",
    )
    assert list(suite.cases) == [Case(dim=8, heads=2), Case(dim=16, heads=2)]
    assert suite.backends == ()
    assert repr(suite.args) == repr(
        {"tile": 64, "eps": 0.001, "fused": False, "name": "64", "mode": "fast", "sizes": [1, 2]}
    )


def test_paths_are_relative_to_the_file(load, tmp_path):
    suite = load('backends = ["k/a.py:f", "pkg.mod:f"]\nknown = "k.toml"\n[grid]\nmask = "m.py:f"\nvalues = "x.pt"')
    assert suite.backends == (f"{tmp_path}/k/a.py:f", "pkg.mod:f")
    assert suite.known == (tmp_path / "k.toml",)
    assert list(suite.cases) == [Case(mask=f"{tmp_path}/m.py:f", values=f"{tmp_path}/x.pt")]
    (tmp_path / "lr=3").mkdir()
    with pytest.raises(UsageError, match="goes into case ids"):
        load('[grid]\nmask = "m.py:f"', "lr=3/suite.toml")


def test_a_case_that_comes_twice_gets_the_checks_of_both():
    grids = [{"checks": "mask", "compile_share": 0}, {"dim": [32, 8], "compile_share": 0}, {"dropout": 0.1}]
    suite = load_suite({"checks": "backward, forward", "cases": "dim=32", "grid": grids})
    assert suite.cases == {
        Case(): Work(("forward", "backward", "mask")),
        Case(dim=8): Work(("forward", "backward"), skip_if_costly=True),
        Case(dropout=0.1): Work(("dropout",)),
    }


def test_includes_are_narrowed_by_checks_and_by_every_selector(load):
    load(TOML.replace('"forward"', '"forward", "lse"'), "base.toml")
    suite = load('include = "base.toml"\nchecks = "forward"\nselect = ["dtype=bf16;q_len=1", "causal=none"]')
    wanted = Selector("dtype=bf16,causal=none;q_len=1,causal=none")
    assert suite.cases == {case: work for case, work in CLEAN.items() if wanted.matches(case)}


def test_compile_share_keeps_about_that_share():
    cases = load_suite({"compile_share": 0.2, "grid": {"q_len": range(1, 1001)}}).cases
    assert 150 < sum(not work.skip_if_costly for work in cases.values()) < 250


RANGES = "[[grid]]\nq_len = {min = 1, max = 2000}\nkv_len = {min = 1, max = 2000}\n"
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 200}]\n" for n in range(5))
MERGES = f"a: &a {dict.fromkeys(range(1000), 1)}\nb: [{'{<<: *a}, ' * 1000}]"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("size.toml", "#" * (files.MAX_BYTES + 1), "limit of 4 MiB"),
        ("deep.toml", "a = " + "[" * 9 + "]" * 9, "limit of 8 levels"),
        ("deeper.toml", "a = " + "[" * 5000, "limit of 8 levels"),
        ("deeper.yaml", "- " * 5000, "limit of 8 levels"),
        ("aliases.yaml", ALIASES, "limit of 1,000,000 values"),
        ("merges.yaml", MERGES, "limit of 1,000,000 values"),
        ("arguments.yaml", ALIASES + "args: {x: *a2, y: *a5}", "limit of 1,000,000 values"),
        ("texts.yaml", f"description: [&a {'x' * 10_000}, {'*a, ' * 500}]", "aliases expanded, larger than"),
        ("dotted.toml", "a." * 10**6 + "a = 1", "limit of 8 levels"),
        ("quoted.toml", "[" + "'a' . " * 10**5 + "a]", "limit of 8 levels"),
        ("number.toml", "[grid]\ndim = 0x" + "f" * 10**4, "beyond 64 bits"),
        ("selectors.toml", f"cases = 'dim=1'\nselect = {['dim=1;' * 200] * 2}", "together, the selectors are longer"),
        ("range.toml", "[grid]\nq_len = {min = 0, max = 2000000000}", "at most 100,000"),
        ("product.toml", RANGES, "the limit is 2,000,000"),
        ("pairs.toml", RANGES.replace("2000", "500") + 'strategy = "pairwise"', "the limit is 200,000"),
        ("includes.toml", f"include = {['long-context'] * 101}", "limit of 100 files"),
        ("elements.toml", "[grid]\nbatch = 65536\nq_len = 65536", "the limit is 4,294,967,296"),
    ],
    ids=lambda text: text[:16],
)
def test_limits(load, name, text, message):
    with pytest.raises(UsageError, match=f"{name}: .*{message}"):
        load(text, name).cases  # noqa: B018


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_text_comments_and_numbers_are_not_nesting(load, quote):
    dots, inner = "." * 20, {'"': r"\"", "'": '"', '"""': '""\n', "'''": "''\n"}[quote]
    scales = [n + 0.5 for n in range(20)]
    suite = load(f"description = {quote}{inner}{dots}{quote}  # it's {dots}\ngrid.scale = {scales}")
    assert (suite.description[-20:], [case.scale for case in suite.cases]) == (dots, scales)


def test_yaml_is_read_alike_without_libyaml(load, monkeypatch):
    monkeypatch.delattr("yaml.CBaseLoader", raising=False)
    assert load(YAML, "a.yaml").cases == CLEAN


def test_ranges_count_towards_a_limit_on_values(load, monkeypatch):
    monkeypatch.setattr(config, "MAX_VALUES", 5000)
    with pytest.raises(UsageError, match=r"grid 2: .*limit of 5,000 values"):
        load((RANGES + 'strategy = "random"\n') * 3)


def test_the_page_documents_every_axis_with_its_values():
    rows = {
        match[1]: match[0]
        for match in re.finditer(r"(?m)^\| `([\w-]+)` \|.*", PAGE.partition("## Axes")[2].partition("###")[0])
    }
    for axis, reader in ((name, axis.read) for name, axis in AXES.items()):
        words = reader.words if isinstance(reader, Choice) else ()
        assert [w for w in words if f"`{w}`" not in (PAGE if axis in ("values", "layout") else rows[axis])] == []
        default = rows[axis].split("|")[2].strip(" `")
        assert default in ("as `heads", "as `dim") or Case.parse(f"{axis}={default}") == Case()
        assert default.startswith("as") or getattr(Case(), axis) == reader(default)
    names = (*config._TOP_KEYS, *config._GRID_KEYS, *grid.STRATEGIES, *WINDOW_SIDES, *DERIVED, *CHECKS)
    assert [name for name in (*names, *shipped_names()) if f"`{name}`" not in PAGE] == []
    limits = (config.MAX_RANGE, config.MAX_VALUES, files.MAX_NODES, grid.MAX_CASES, grid.MAX_COMBINATIONS, MAX_LENGTH)
    assert [limit for limit in (*limits, MAX_ELEMENTS) if f" {limit:,} " not in PAGE] == []


def test_the_page_s_examples_load(load):
    examples = re.findall(r"(?s)```(toml|yaml)\n(.*?)```", PAGE)
    suites = [load(text, f"example.{language}") for language, text in examples]
    assert all(suite.cases for suite in suites)
    assert [language for language, _ in examples[:2]] == ["toml", "yaml"]
    assert (suites[0].cases, suites[0].backends) == (suites[1].cases, suites[1].backends)
    selectors = re.findall(r"(?m)^\| `([^`]*[=<>][^`]*)` \|", PAGE)
    assert selectors
    assert all(any(map(Selector(text.replace("\\|", "|")).matches, load_suite("quick").cases)) for text in selectors)


def test_json_as_python_writes_it(tmp_path):
    description = "\N{ROCKET} and the text \\ud83d\\ude00"
    path = tmp_path / "suite.json"
    path.write_text(json.dumps({"description": description, "grid": [{"q_len": 3}]}, indent="\t"))
    assert files.read_table(path)["description"] == description
