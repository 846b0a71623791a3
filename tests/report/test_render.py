import base64
import hashlib
import html
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from report.samples import CASES, good, report, result, results
from rich.console import Console

from attncheck.report.failure import describe_failure
from attncheck.report.store import write_report
from attncheck.report.terminal import print_diff, print_report
from attncheck.results.diff import diff
from attncheck.results.model import BackendInfo, Environment, Finding, Picture
from attncheck.results.store import load_report
from attncheck.results.summary import finish

# What a user's text may hold, and how it must read.
UNUSUAL_LAYOUTS = {
    "script": ("</script><script>document.title='ran'</script><!--", None),
    "attribute": ('"><img src=x> &amp; {{ 1 + 1 }}', None),
    "cdata": ("]]>", None),
    "rich": ("[red]x[/blue] :smile:", None),
    "markdown": ("a|b ``` *c* _d_ [e](f) \\|", None),
    "control": ("\x00\x1b[31m\r\x07\x9b\u202e\uffff", r"\x00\x1b[31m\r\x07\x9b\u202e\uffff"),
    "newline": ("a\n# b", "a # b"),
}
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
PICTURES = [
    Picture("error", "out", "query", "head", (2, 2), ["09", "x0"]),
    Picture("mask", "keys", "query", "key", (2, 2), ["1+", "-0"]),
]


def holding(text):
    """A report and its baseline, with the text wherever a user or a kernel can put some."""
    fields = dict.fromkeys(("reason", "location", "diagnosis", "traceback", "kernel", "script"), f"R{text}R")
    picture = replace(PICTURES[1], title=text, rows=text, columns=text)
    name, statuses = f"B{text}B", ("pass", "fail", "error", "unsupported", "skipped")
    listed = [result(c, s, backend=name, pictures=[picture], **fields) for c, s in zip(CASES, statuses, strict=False)]
    listed += [result(CASES[9], "known", backend=name, known=text), result(text, "fail", backend=name, check=text)]
    infos = [
        BackendInfo(name, name, versions={text: text}, conventions={text: text}, notes=[text], precision=text),
        BackendInfo(f"U{text}", "u", unavailable=text),
    ]
    new = report(listed, backends=infos, config=text, args={text: text}, stopped=text)
    new = replace(new, warnings=[text], environment=Environment("cpu", text, text, {text: text}))
    example = replace(listed[1], reason=text)
    new.findings += [
        Finding(name, "limit", "q_len=1,kv_len=1,dtype=fp16", "", 0, example, True, family=text, words=text)
    ]
    new = finish(replace(new, results=[*new.results, result(CASES[1], "timeout", backend=name, check="lse")]))
    return new, report(results(cases=CASES[:12], backend=name), backends=[BackendInfo(name, name, precision=text)])


def printed(show, *arguments, width=80, **options):
    console = Console(file=io.StringIO(), width=width, force_terminal=False, color_system=None)
    show(*arguments, console, **options)
    return console.file.getvalue()


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += data if self.lasttag != "script" else ""


def views(text, folder):
    """Each report's structure, and the text that its reader sees."""
    new, old = holding(text)
    write_report(new, folder, baseline=old)
    assert load_report(folder) == new
    page = Parsed((folder / "report.html").read_bytes().decode())
    summary = Parsed(MarkdownIt().enable("table").render((folder / "summary.md").read_bytes().decode()))
    elements = list(ElementTree.parse(folder / "junit.xml").iter())
    screens = [printed(print_report, new), printed(print_diff, diff(old, new))]
    failure = describe_failure(next(r for r in new.results if r.status == "error"), new.backends[0], new.run)
    return {
        "html": (sorted(page.tags), page.text),
        "markdown": (sorted(summary.tags), summary.text),
        "junit": (
            sorted(e.tag for e in elements),
            " ".join(f"{e.text} {' '.join(e.attrib.values())}" for e in elements),
        ),
        "terminal": (None, screens[0]),
        "diff": (None, screens[1]),
        "failure": (None, failure),
    }


@pytest.fixture(scope="module")
def harmless(tmp_path_factory):
    return views("harmless", tmp_path_factory.mktemp("harmless"))


@pytest.mark.parametrize("kind", UNUSUAL_LAYOUTS)
def test_text_stays_text_in_every_report(kind, harmless, tmp_path):
    text, reads = UNUSUAL_LAYOUTS[kind]
    for name, (structure, seen) in views(text, tmp_path).items():
        assert structure == harmless[name][0], name
        assert f"B{reads or text}B" in seen, name
        assert f"R{reads or text}R" in seen, name
        assert not CONTROL.search(seen), name


def test_undecodable_bytes_in_a_message_are_spelled_out(tmp_path):
    write_report(holding("\udcff")[0], tmp_path)
    assert all("\\udcff" in path.read_text(encoding="utf-8") for path in tmp_path.iterdir())


def test_a_failure_reads_in_order_and_is_never_wrapped():
    small = "dtype=bf16,q_len=1,kv_len=65,dim=64"
    fields = {
        "smallest": small,
        "location": "the last tile",
        "cause": "c",
        "diagnosis": "padding",
        "script": "repro/a.py",
    }
    listed = results(lambda case: case.dtype == "bf16", **fields)
    infos = [BackendInfo("mine", "mine.py:attention"), BackendInfo("jax", "jax", "not installed")]
    made = report(listed, backends=infos)
    limit = Finding("mine", "limit", "q_len>kv_len", "", 0, result(CASES[0], "crash", script="repro/b.py"), True)
    made.findings = [replace(made.findings[0], selector="dtype=bf16", isolated=True), replace(limit, words="more")]
    made.results.append(result(CASES[0].replace(q_len=2), "crash"))
    assert printed(print_report, made, width=40, folder="out").split("\n\n")[1:] == [
        "BUG  dtype=bf16   196 results of forward\n"
        "  cause     padding\n"
        "  where     the last tile\n"
        f"  smallest  {small}\n"
        "  measured  dtype=bf16,q_len=1,kv_len=1,heads=4,dim=64\n"
        "  out       212x its rounding budget, 96x PyTorch's error, worst 0.31 at [0, 0, 0, 17]\n"
        "  script    out/repro/a.py\n"
        f"  rerun     attncheck repro {small} --backend mine.py:attention",
        "Unchecked limits: it accepts these and goes wrong\n"
        "  q_len>kv_len  more: crash for a reason\n"
        "                out/repro/b.py",
        "unavailable  jax: not installed",
        "Report: out/report.html\n"
        "To accept the limits: --write-contract FILE, and from then on --contract FILE\n"
        "Does not conform: 196 passed, 197 failed; 1 bug, 1 unchecked limit. "
        "Elsewhere it conforms within: fp16; dim 64; dense; not causal; gqa; forward\n",
    ]


def junit_counts(folder):
    root = ElementTree.parse(folder / "junit.xml").getroot()
    assert set(root.attrib) <= {"name", "time", "tests", "failures", "errors"}  # all that xUnit's schema allows here
    return [
        *(int(root.get(name)) for name in ("tests", "failures", "errors")),
        sum(int(s.get("skipped")) for s in root),
    ]


def test_unavailable_backends_take_one_line_for_each_reason():
    absent = {"a": "runs on cuda, not on cpu", "b": "runs on cuda, not on cpu", "c": "ImportError: bad ABI"}
    infos = [BackendInfo(name, name, reason) for name, reason in absent.items()]
    infos += [
        BackendInfo(f"{x}-{n}", x, "pip install it", missing_library=x) for x in ("jax", "aiter") for n in range(9)
    ]
    assert printed(print_report, report(results(), backends=infos)).split("\n\n")[1].splitlines() == [
        "unavailable  a, b: runs on cuda, not on cpu",
        "             c: ImportError: bad ABI",
        "             not installed: jax, aiter (see `attncheck backends`)",
    ]


def test_junit_is_red_when_the_run_is(tmp_path):
    statuses = ("pass", "fixed", "fail", "error", "crash", "known", "unsupported")
    mixed = report(list(map(result, CASES, statuses)))
    write_report(mixed, tmp_path)
    assert junit_counts(tmp_path) == [7, 1, 2, 2]
    write_report(mixed, tmp_path, baseline=mixed)
    assert junit_counts(tmp_path) == [7, 0, 0, 5]
    write_report(report([result(CASES[0])]), tmp_path, baseline=mixed)
    assert junit_counts(tmp_path) == [2, 1, 0, 0]
    write_report(report([result(CASES[0], "unsupported")]), tmp_path)
    assert junit_counts(tmp_path) == [2, 0, 1, 1]
    write_report(report([result(CASES[0], "crash")]), tmp_path, baseline=report([result(CASES[0], "fail")]))
    assert junit_counts(tmp_path) == [2, 1, 1, 0]


def test_the_summary_fits_a_step_summary(tmp_path):
    long = dict.fromkeys(("reason", "location", "diagnosis", "kernel", "script"), "😀" * 5000)
    write_report(report([result(CASES[0], "error", backend=f"b{n}", **long) for n in range(60)]), tmp_path)
    assert (tmp_path / "summary.md").stat().st_size < 2**20
    assert (tmp_path / "summary.md").read_text(encoding="utf-8").endswith("```\n\nThe rest is in report.html.\n")


# Uses the page as a reader would, and leaves what it saw in the title.
VISIT = """
const one = (selector) => document.querySelector(selector);
const many = (selector) => [...document.querySelectorAll(selector)];
const look = () => [one("#matching").value, many(".finding:not([hidden])").length];
const set = (name, value) => {
  one(`[name=${name}]`).value = value;
  one(`[name=${name}]`).dispatchEvent(new Event("input", { bubbles: true }));
  return look();
};
const opaque = (canvas) => [...canvas.getContext("2d").getImageData(0, 0, 2, 2).data].filter((_, i) => i % 4 === 3);
const seen = { title: document.title, start: look(), images: many("img").length, scripts: many("script").length };
seen.pictures = many(".finding:first-of-type canvas").map((canvas) => opaque(canvas).map(Boolean));
seen.curves = many("#curves polyline").map((line) => line.points.length);
seen.changes = one("#changes .badge").textContent;
seen.search = set("text", "kv_len=64");
one("[type=reset]").click();
seen.faults = set("status", "fault");
one("#next").click();
seen.page = one("#page").value;
one(".matrix tbody tr:last-child [title^=gqa]").click();
seen.cell = look();
one("#rows tr").click();
seen.row = [...one("#rows tr").querySelectorAll(".name, .aside, .command code")].map((node) => node.textContent);
seen.themes = [0, 1].map(() => (one("#theme").click(), getComputedStyle(document.body).backgroundColor));
document.title = JSON.stringify(seen);
"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_works_in_a_browser(tmp_path):
    name = UNUSUAL_LAYOUTS["script"][0] + UNUSUAL_LAYOUTS["attribute"][0]
    listed = results(lambda case: case.kv_len == 113, pictures=PICTURES)
    listed += results(lambda case: case == CASES[2], "error", backend=name, reason=name)
    infos = [BackendInfo("mine", "mine"), BackendInfo(name, "k.py:f")]
    baseline = report([replace(each, status="pass", measurements={"out": good()}) for each in listed])
    write_report(report(listed, backends=infos), tmp_path, baseline=baseline)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"(src|href)=\"[^#]", page)

    visit = f"{{{VISIT}}}"
    allowed = base64.b64encode(hashlib.sha256(visit.encode()).digest()).decode()
    page = page.replace("script-src ", f"script-src 'sha256-{allowed}' ", 1) + f"<script>{visit}</script>"
    (tmp_path / "visit.html").write_text(page, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *flags, "--enable-logging=stderr", "--dump-dom", (tmp_path / "visit.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
    assert not [line for line in done.stderr.splitlines() if "CONSOLE" in line]

    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout)[1]))
    assert len(set(seen.pop("themes"))) == 2
    assert seen == {
        "title": "attncheck: regressed",
        "images": 0,
        "scripts": 3,
        "start": ["784 of 784 results", 2],
        "pictures": [[False, True, True, False], [True, False, True, False], [True, True, True, False]],
        "curves": [5, 5],
        "changes": "new",
        "search": ["112 of 784 results", 0],
        "faults": ["57 of 784 results", 2],
        "page": "Page 2 of 3",
        "cell": ["196 of 784 results", 1],
        "row": [name, name, f"attncheck repro {CASES[2]} --backend k.py:f"],
    }
