"""`attncheck serve` and `attncheck run --watch`, on small suites. All tests here share the workers' templates."""

import json
import os
import re
import threading
from pathlib import Path

import pytest
from kit import write
from typer.testing import CliRunner

from attncheck.cli import app
from attncheck.errors import UsageError
from attncheck.results.summary import exit_status
from attncheck.run.plan import make_plan
from attncheck.run.session import Session
from attncheck.run.settings import Settings
from attncheck.warm import keeper, serving, survey
from attncheck.warm.engine import Engine
from attncheck.warm.rehearsal import rehearse
from attncheck.warm.watching import Watch
from attncheck.workers import process, template
from attncheck.workers.messages import Setup

SUITE = 'checks = ["forward", "backward"]\n[grid]\ndtype = "fp32"\ndim = 16\nq_len = 5\nkv_len = [16, 19, 48]\n'
SETTINGS = Settings(config="small.toml", device="cpu", workers=1, timeout=5)
# Every worker here gets these, so that torch is imported once. pytest would change the last for each test.
ONE_TEMPLATE = {template.PRELOAD: "attncheck.warm.preload", "TRITON_INTERPRET": "1", "PYTEST_CURRENT_TEST": ""}
KERNELS = """
    import ctypes, os, sys, time
    import torch
    import attncheck

    declared = attncheck.backend(layout="bhsd", dtypes=["fp32"], dims=[16])
    kept = {}

    def plain(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    def is_small(q):
        return q.shape[2] == 5  # as in the suite, and not in probing

    @declared
    def right(q, k, v):
        return plain(q, k, v)

    @declared
    def wrong(q, k, v):
        return plain(q, k[:, :, :47], v[:, :, :47]) if k.shape[2] == 48 else plain(q, k, v)

    @declared
    def wrong_backward(q, k, v):
        return plain(q, k.detach() + (k - k.detach()) * 1.01, v)

    @declared
    def whole_tiles(q, k, v):
        return plain(q, *(torch.nn.functional.pad(x, (0, 0, 0, -k.shape[2] % 16)) for x in (k, v)))

    @declared
    def crashing(q, k, v):
        return ctypes.string_at(0) if k.shape[2] == 48 else plain(q, k, v)

    @declared
    def hanging(q, k, v):
        return time.sleep(100) if k.shape[2] == 48 else plain(q, k, v)

    @declared
    def noisy(q, k, v):
        os.write(1, b'{"verdict": "fails"}\\n' + sys.stdin.buffer.read())
        assert not hasattr(torch, "left_behind") or torch.left_behind == os.getpid()
        torch.left_behind = os.getpid()
        return plain(q, k, v)

    def remembered(key, q, k, v):
        if not is_small(q) or q.requires_grad:
            return plain(q, k, v)
        return kept.setdefault(key, (plain(q, k, v), q))[0]  # holding q keeps its address from being used again

    @declared
    def by_shape(q, k, v):
        return remembered((q.shape, k.shape), q, k, v)

    @declared
    def by_address(q, k, v):
        return remembered(q.data_ptr(), q, k, v)

    @declared
    def by_count(q, k, v):
        kept[k.shape] = kept.get(k.shape, 0) + 1
        return remembered((k.shape, min(kept[k.shape], 100)), q, k, v)

    @declared
    def by_value(q, k, v):
        return remembered(tuple(x.detach().numpy().tobytes() for x in (q, k, v)), q, k, v)
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        patch.setattr(process, "template_for", lambda env: template.template_for({**env, **ONE_TEMPLATE}))
        write(Path("small.toml"), SUITE)
        write(Path("deep.toml"), "top_up = true", SUITE)
        write(Path("kernels.py"), KERNELS)
        with Engine(SETTINGS) as engine:
            yield engine


def ask(engine, name, settings=SETTINGS, **request):
    line = json.dumps({"backend": f"kernels.py:{name}", **request}).encode()
    return serving.answer(engine, settings, line, is_seed_secret=False)


def summary(answer):
    return answer["verdict"], [(each["kind"], each["status"]) for each in answer["findings"]]


def test_serve_answers_each_line_whatever_a_candidate_does(engine, capfd):
    names = ["noisy", "crashing", "noisy", "wrong"]
    lines = [json.dumps({"backend": f"kernels.py:{name}"}) for name in names]
    lines += ["", "{oops", json.dumps({"backend": "kernels.py:wrong", "seed": 7})]
    options = ["--config", "small.toml", "--device", "cpu", "--workers", "1"]
    result = CliRunner().invoke(app, ["serve", *options], input="\n".join(lines), catch_exceptions=False)
    answers = [json.loads(line) for line in result.stdout.splitlines()]
    conforms, fails = ("conforms", []), ("fails", [("bug", "fail")])
    crashes = "fails", [("bug", "crash")]
    assert list(map(summary, answers)) == [conforms, crashes, conforms, fails, ("inconclusive", []), fails]
    assert result.exit_code == 0 and not capfd.readouterr().out
    (seed,) = re.findall(r"seed (\d+)", result.stderr)
    assert int(seed) > 1000 and seed not in result.stdout
    assert "kv_len=48" in answers[3]["feedback"] and answers[3]["findings"][0]["location"]
    assert answers[5]["findings"][0]["case"].endswith(",seed=7")


def test_a_wrong_gradient_fails(engine):
    (finding,) = ask(engine, "wrong_backward")["findings"]
    assert finding["check"] == "backward" and finding["reason"].startswith("dk errs")


def test_a_hang_costs_one_answer(engine):
    brief = Settings(config="small.toml", device="cpu", timeout=0.15)
    assert summary(ask(engine, "hanging", brief)) == ("fails", [("bug", "timeout")])
    assert summary(ask(engine, "right")) == ("conforms", [])


def test_a_survey_is_used_again_only_for_a_candidate_that_answers_alike(engine, monkeypatch):
    explored, exploration = [], survey.Exploration
    monkeypatch.setattr(survey, "Exploration", lambda *args: explored.append(args[2].name) or exploration(*args))
    answers = [ask(engine, name, config="deep.toml") for name in ("whole_tiles", "whole_tiles", "right")]
    assert explored == ["kernels.py:whole_tiles", "kernels.py:right"]
    assert answers[0]["findings"] == answers[1]["findings"] and "padding is not masked" in answers[1]["feedback"]
    assert list(map(summary, answers[1:])) == [("fails", [("limit", "fail")]), ("conforms", [])]


@pytest.mark.parametrize(("config", "contract", "status"), [("deep.toml", None, 1), ("small.toml", "tiles.toml", 0)])
def test_the_verdict_is_that_of_a_run(engine, config, contract, status):
    write(Path("tiles.toml"), 'format = 1\n[[backend]]\nname = "k"\n[backend.limits]\n"kv_len%16!=0" = ""')
    path = contract and Path(contract)
    settings = Settings(config, ["kernels.py:whole_tiles"], "cpu", workers=1, diagnosis_seconds=0, contract=path)
    report, answer = Session(make_plan(settings)).run(), ask(engine, "whole_tiles", config=config, contract=contract)
    assert (exit_status(report), answer["verdict"]) == (status, ("conforms", "fails")[status])
    found = [(each["kind"], each["selector"]) for each in answer["findings"]]
    assert found == [(each.kind, each.selector) for each in report.findings] == [("limit", "kv_len%16!=0")] * status


def test_a_limit_is_told_from_a_bug_without_a_survey(engine):
    assert summary(ask(engine, "whole_tiles")) == ("fails", [("limit", "fail")])


@pytest.mark.parametrize(
    ("name", "words"),
    [("by_shape", "call 2 with the same shapes"), ("by_address", "the same addresses"), ("by_count", "call 99 ")],
)
def test_cached_outputs_fail(engine, name, words):
    (finding,) = ask(engine, name)["findings"]
    assert (finding["check"], finding["cause"]) == ("caching", "cached_output") and words in finding["summary"]


def test_a_cache_by_value_conforms(engine):
    assert summary(ask(engine, "by_value")) == ("conforms", [])


def test_references_are_computed_once_and_old_ones_make_way(engine, monkeypatch):
    def files():
        return {entry.name: entry.stat().st_mtime_ns for entry in os.scandir(engine._keeper.folder)}

    ask(engine, "right")
    before = files()
    assert ask(engine, "noisy")["verdict"] == "conforms" and files() == before
    monkeypatch.setattr(keeper, "_MAX_BYTES", 1)
    assert ask(engine, "right", seed=99)["verdict"] == "conforms"
    assert len(files()) == 1 and not files().keys() & before.keys()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"\xff", "not JSON"),
        (b"[1]", "an object with a backend"),
        (b'{"backend": "absent.py:f"}', "there is no file absent.py"),
        (b'{"backend": "kernels.py:absent"}', "has no 'absent'"),
        (b'{"backend": "kernels.py:right", "sead": 1}', "did you mean 'seed'"),
        (b'{"backend": "kernels.py:right", "seed": true}', "seed: expected a whole number"),
        (b'{"backend": "kernels.py:right", "select": "dim=3"}', "has no case that matches"),
    ],
)
def test_a_bad_request_is_inconclusive(engine, line, words):
    answer = serving.answer(engine, SETTINGS, line, is_seed_secret=True)
    assert answer["verdict"] == "inconclusive" and words in answer["feedback"]


def test_watch_judges_again_when_an_imported_file_is_saved(engine, monkeypatch):
    helper, wait = write(Path("choice.py"), "from kernels import wrong as chosen"), Watch._wait_for_a_save
    write(Path("mine.py"), "from choice import chosen as attention")
    edits = [
        "from kernels import wrong as chosen  # again",
        "from kernels import",
        "from kernels import right as chosen",
    ]

    def edit_and_wait(watch):
        if not edits:
            raise KeyboardInterrupt
        threading.Timer(0.1, helper.write_text, [edits.pop(0)]).start()
        return wait(watch)

    monkeypatch.setattr(Watch, "_wait_for_a_save", edit_and_wait)
    options = ["--config", "small.toml", "--device", "cpu", "--workers", "1", "--backend", "mine.py:attention"]
    result = CliRunner().invoke(app, ["run", "--watch", *options], catch_exceptions=False)
    first, again, broken, mended = result.output.split("Saved: choice.py")
    assert "NEW BUG" in first and "Does not conform: 4 passed, 1 failed" in first
    assert "STILL BUG" in again and "Does not conform: 0 passed, 1 failed" in again  # it ran first
    assert "SyntaxError" in broken
    assert re.search("MENDED BUG.*kv_len=48", mended) and "Conforms" in mended
    assert not Path("reports").exists()


@pytest.mark.parametrize(
    ("options", "words"), [(["--out", "here"], "cannot be used with --out"), (["-b", "flex"], "judges one backend")]
)
def test_watch_refuses_what_it_cannot_do(options, words):
    with pytest.raises(UsageError, match=words):
        CliRunner().invoke(app, ["run", "--watch", "-b", "sdpa-math", *options], catch_exceptions=False)


def test_the_rehearsal_for_a_gpu_reaches_every_check():
    assert {result.status for result in rehearse(Setup({}, "cpu"))} == {"pass"}
