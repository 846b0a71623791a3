"""What CI relies on, end to end: every way to run gives one answer, a killed run resumes, and the gate is right."""

import importlib.util
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from run.ci_project import KERNEL, RUN, command, finished, started, survivors, verdicts, wait_for, write_project
from run.two_nodes import two_nodes
from typer.main import get_command
from typer.testing import CliRunner

from attncheck.cli import app
from attncheck.errors import UsageError
from attncheck.report.store import write_report
from attncheck.results.model import BackendInfo, Environment, Report, Result
from attncheck.results.store import load_report, read_journal
from attncheck.run.plan import make_plan
from attncheck.run.recorder import Recorder
from attncheck.run.settings import Settings

QUICKLY = ("--diagnosis-seconds", "0")


def in_process(*args):
    """For the commands that start no worker."""
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    return result.exit_code, result.output


def in_pairs(work, items):
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(items, pool.map(work, items), strict=True))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The folder of one plain run of the project."""
    folder = write_project(tmp_path_factory.mktemp("reference"))
    status, output = command(folder, *RUN, *QUICKLY, "--out", "out")
    assert status == 1, output
    report = load_report(folder / "out")
    assert {status for status, n in report.summary.items() if n} == {"pass", "fail", "unsupported"}
    assert [(finding.kind, finding.selector) for finding in report.findings] == [("bug", "")]
    assert any("batch=3" in result.case and result.status == "pass" for result in report.results)  # the top-up
    return folder / "out"


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path / "project")


def test_xdist_gives_the_clis_verdicts_in_one_report(reference, project):
    options = ("--attncheck-config", "ci.toml", "--attncheck-device", "cpu", "--attncheck-out", "out")
    status, output = command(project, "-n", "2", "-v", "--attncheck-diagnosis-seconds", "2", *options, module="pytest")
    assert status == 1 and "5 failed, 8 passed, 1 skipped" in output, output
    assert "[gw0]" in output and "[gw1]" in output
    assert verdicts(project / "out") == verdicts(reference)
    assert len(read_journal(project / "out/results.jsonl")) == len(verdicts(reference))
    assert any(result.diagnosis and result.script for result in load_report(project / "out").results)


def test_merged_shards_give_the_clis_verdicts(reference, project):
    runs = in_pairs(lambda n: command(project, *RUN, *QUICKLY, "--shard", f"{n}/2", "--out", n), "12")
    assert all(status in (0, 1) and verdicts(project / n) for n, (status, _) in runs.items()), runs
    assert in_process("merge", project / "1", project / "2", "--out", project / "out")[0] == 1
    assert verdicts(project / "out") == verdicts(reference)


# The doomed node stops inside a task, after its forward check. The other waits for that, so that both have work.
NODE_HOOK = """\
import os, pathlib, time
stuck = pathlib.Path(__file__).with_name("stuck")
with stuck.with_name("sources").open("a") as log:
    print(os.environ["NODE"], source, file=log)
if os.environ["NODE"] == "doomed" and q.requires_grad:
    stuck.touch()
    time.sleep(600)
while os.environ["NODE"] == "head" and not stuck.exists():
    time.sleep(0.05)
"""
IMPATIENT = (
    "from attncheck import cli; from attncheck.workers import cluster; cluster.SCHEDULING_SECONDS = 1; cli.main()"
)


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_a_ray_cluster_that_loses_a_node_gives_the_clis_verdicts(reference, project, tmp_path):
    (tmp_path / "hook.py").write_text(NODE_HOOK)
    with two_nodes(HOOK=str(tmp_path / "hook.py")) as cluster:
        options = ("--ray", cluster.address, "--workers", "2", "--timeout", "300", "--out", "out")
        with started(project, *RUN, *QUICKLY, *options, **cluster.env) as run:
            wait_for(tmp_path / "stuck", run)
            cluster.kill_second_node()
            status, output = finished(run)
        (tmp_path / "impatient.py").write_text(IMPATIENT)
        on_a_gpu = (*RUN, "--device", "cuda", "--ray", cluster.address)
        refused, why = command(project, *on_a_gpu, module="impatient", PYTHONPATH=str(tmp_path), **cluster.env)
    assert refused == 2 and "no Ray actor could be scheduled within 1 s: each needs one GPU" in why, why
    assert status == 1, output
    assert verdicts(project / "out") == verdicts(reference)
    assert len(read_journal(project / "out/results.jsonl")) == len(verdicts(reference))
    sources = dict(line.split(" ", 1) for line in (tmp_path / "sources").read_text().splitlines())
    assert len({*sources.values(), str(project / "kernels/tiles.py")}) == 3  # each node ran a copy of its own
    assert not Path(sources["head"]).exists()
    assert load_report(project / "out").backends == load_report(reference).backends


# Logs each call. With STOP_AT, that call never returns.
CALLS_HOOK = """\
import os, pathlib, time
calls = pathlib.Path(__file__).with_name("calls")
with calls.open("a") as log:
    print(q.dtype, q.shape, k.shape, q.requires_grad, file=log)
if len(calls.read_text().splitlines()) == int(os.environ.get("STOP_AT", 0)):
    calls.with_name("stuck").touch()
    time.sleep(600)
"""


def test_resume_after_kill_9_loses_and_repeats_nothing(reference, project, tmp_path):
    (tmp_path / "hook.py").write_text(CALLS_HOOK)
    options, hook, calls = (*RUN, *QUICKLY, "--out", "out"), str(tmp_path / "hook.py"), tmp_path / "calls"
    with started(project, *options, HOOK=hook, STOP_AT="10") as run:
        wait_for(tmp_path / "stuck", run)
        journal = project / "out/results.jsonl"
        workers = run.children(recursive=True)
        run.kill()
        run.wait()
    assert workers and not survivors(workers)
    kept, before = read_journal(journal), calls.read_text().splitlines()
    assert len(kept) in (8, 9)  # the ninth may still have been in the pipe
    with journal.open("a") as file:
        file.write('{"backend": "mine.py:atten')
    calls.unlink()

    status, output = command(project, *options, "--resume", HOOK=hook)
    assert status == 1 and f"{len(kept)} of them resumed" in output, output
    assert verdicts(project / "out") == verdicts(reference)
    whole = read_journal(journal)
    assert len(whole) == len(verdicts(reference)) and all(result in whole for result in kept)
    assert not set(before[: len(kept)]) & set(calls.read_text().splitlines())


def test_resume_reuses_nothing_after_an_edit_to_the_kernel_or_to_its_import(reference, tmp_path):
    mends = {"mine.py": ("keys = used_keys(q, k)", "keys = k.shape[2]"), "tiles.py": ("// 64 * 64", "// 1 * 1")}

    def resume_mended(file):
        project = write_project(tmp_path / f"project-{file}")
        shutil.copytree(reference, project / "out")
        path = project / "kernels" / file
        path.write_text(path.read_text().replace(*mends[file]))
        return command(project, *RUN, "--out", "out", "--resume")

    for status, output in in_pairs(resume_mended, mends).values():
        assert status == 0 and "36 passed" in output, output
        assert "reused nothing of mine.py:attention" in output and "resumed" not in output


RETURN = "    return out.to(q.dtype)"
# Rounding to a grid twice as coarse as the dtype's doubles the mean error.
COARSER = """\
    step = 2 * torch.finfo(q.dtype).eps * torch.exp2(out.detach().abs().log2().floor()).clamp(min=1e-9)
    out = out + ((out / step).round() * step - out).detach()
"""
EDITS = {
    "nothing": ("", 0, "0 new failures, 0 lost, 0 less accurate, 0 fixed, 12 still failing, 24 still passing"),
    "a new fault": ("    out = out * (1.1 if q.shape[2] == 40 else 1)\n", 1, "12 new failures, 0 lost, 0 less"),
    "a new assert": ("    assert k.shape[2] >= 128, 'two tiles at least'\n", 1, " 10 lost, 0 less"),
    "a doubled error": (COARSER, 1, "0 new failures, 0 lost, 12 less accurate"),
}


@pytest.fixture(scope="module")
def gated(reference, tmp_path_factory):
    """For each edit, the project and what its run against the baseline gave."""
    folder = tmp_path_factory.mktemp("gated")

    def run_edited(edit):
        project = write_project(folder / edit, KERNEL.replace(RETURN, EDITS[edit][0] + RETURN))
        return project, *command(project, *RUN, *QUICKLY, "--baseline", reference, "--out", "out")

    return in_pairs(run_edited, EDITS)


@pytest.mark.parametrize("edit", EDITS)
def test_the_gate_after(edit, reference, gated):
    (_, wanted, counts), (project, status, output) = EDITS[edit], gated[edit]
    assert status == wanted, output
    status, output = in_process("diff", reference, project / "out")
    assert status == wanted and counts in output, output
    junit = ElementTree.parse(project / "out/junit.xml").getroot()
    assert bool(int(junit.get("failures"))) == bool(wanted)
    if edit == "a doubled error":
        assert 1.8 < float(re.search(r"grew ([\d.]+)x", output)[1]) < 2.3


AWKWARD = "<script>alert(1)</script> ]]> [red]x[/red] a|b `c` \x1b[31m\x00\x07"
SHOWN = "<script>alert(1)</script> ]]> [red]x[/red] a|b `c` \\x1b[31m\\x00\\x07"
FILE = "<script>]]>[red]|\x1b.py"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.scripts, self._tag = "", [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self._tag = tag

    def handle_endtag(self, tag):
        self._tag = ""

    def handle_data(self, data):
        if self._tag == "script":
            self.scripts.append(data)
        else:
            self.text += data


def test_awkward_text_from_a_kernel_stays_text(project):
    from markdown_it import MarkdownIt  # rich's dependency

    # An accident that quotes the text, and a refusal that does.
    raising = f"    if q.shape[2] == 40: getattr(q, {AWKWARD!r})\n    assert q.shape[2] != 24, {AWKWARD!r}\n"
    (project / "kernels" / FILE).write_text(KERNEL.replace(RETURN, raising + RETURN))
    options = ("--backend", f"kernels/{FILE}:attention", "--select", "kv_len=64,dtype=fp16", "--out", "out")
    status, terminal = command(project, *RUN, "--diagnosis-seconds", "1", *options)
    assert status == 1, terminal

    out, name = project / "out", "<script>]]>[red]|\\x1b.py:attention"
    (error, *_) = (r for r in json.loads((out / "report.json").read_text())["results"] if r["status"] == "error")
    assert error["backend"] == f"{FILE}:attention" and "<script>alert(1)</script> ]]> [red]x[/red]" in error["reason"]
    junit = ElementTree.parse(out / "junit.xml")
    page = Page((out / "report.html").read_text())
    summary = Page(MarkdownIt("commonmark").enable("table").render((out / "summary.md").read_text()))
    in_junit = " ".join(value for element in junit.iter() for value in element.attrib.values())
    for text in (terminal, in_junit, page.text, summary.text):
        assert SHOWN in text and name in text
        assert not re.search("[\x00\x07\x1b]", text)
    assert not summary.scripts and "alert(1)" not in page.scripts
    scripts = list((out / "repro").glob("*.py"))
    assert scripts and all(compile(script.read_bytes(), script, "exec") for script in scripts)


def test_the_example_workflow_uses_only_options_that_exist():
    workflow = yaml.safe_load((Path(__file__).parents[2] / "examples/github-actions.yml").read_text())
    scripts = "\n".join(step.get("run", "") for job in workflow["jobs"].values() for step in job["steps"])
    calls = re.findall(r"attncheck (run|merge|diff) (.*)", scripts.replace("\\\n", " "))
    assert {name for name, _ in calls} >= {"run", "merge"}
    for name, words in calls:
        known = {option for parameter in get_command(app).commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", words)) <= known


def test_a_baseline_does_not_choose_a_predicate_to_run(tmp_path):
    ids = ["dtype=fp32,q_len=128,kv_len=128,dim=32" + mask for mask in ("", ",mask=masks.py:band")]
    results = [Result("sdpa-math", id, "forward", "pass") for id in ids]
    write_report(Report(backends=[BackendInfo("sdpa-math", "sdpa-math")], results=results), tmp_path)

    def replayed(config):
        return [case.id for case in make_plan(Settings(config, baseline=tmp_path)).replayed("sdpa-math")]

    assert replayed({"cases": ids[1]}) == ids
    assert replayed({"cases": "q_len=3"}) == ids[:1]
    with pytest.raises(UsageError, match=r"would run masks\.py:band"):
        replayed(None)


def test_results_survive_a_failure_to_shrink(tmp_path):
    def investigate(report):
        raise UsageError("a worker could not start")

    recorder = Recorder(make_plan(Settings({"cases": "q_len=3"}, ["sdpa-math"], out=tmp_path)))
    recorder.begin(Environment("cpu"), {"sdpa-math": BackendInfo("sdpa-math", "sdpa-math")}, {"sdpa-math": {}})
    recorder.record(Result("sdpa-math", "dtype=fp32,q_len=3,kv_len=128,dim=32", "forward", "fail", "wrong"))
    recorder.conclude(investigate)
    report = load_report(tmp_path)
    assert report.summary["fail"] == 1 and "faults were not isolated: a worker could not start" in report.warnings


def test_an_earlier_report_is_kept_until_a_whole_run_replaces_it(tmp_path):
    def run(status):
        recorder = Recorder(make_plan(Settings({"cases": "q_len=3"}, ["sdpa-math"], out=tmp_path)))
        recorder.begin(Environment("cpu"), {"sdpa-math": BackendInfo("sdpa-math", "sdpa-math")}, {"sdpa-math": {}})
        recorder.record(Result("sdpa-math", "dtype=fp32,q_len=3,kv_len=128,dim=32", "forward", status))
        return recorder

    first, previous = run("pass").conclude(None), tmp_path / "report.previous.json"
    run("fail").close()  # as when it is killed, or the disk is full
    for _ in range(2):
        interrupted = run("fail")
        interrupted.report.run.stopped = "interrupted"
        interrupted.conclude(None)
        assert load_report(previous) == first
    run("error").conclude(None)
    assert load_report(tmp_path).summary["error"] == 1 and not previous.exists()
