"""How reports cope with many results: python benchmarks/report_size.py [--results 100000] [--backends 18].

The results are made up. Each step is timed beside Python's `json` module reading the same report.json, and the page
beside an empty one in the same Chromium.
"""

import argparse
import base64
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from attncheck.cases import Case
from attncheck.report import html, junit, markdown
from attncheck.report.store import write_report
from attncheck.results import ids
from attncheck.results.diff import diff
from attncheck.results.findings import with_findings
from attncheck.results.model import BackendInfo, Measurement, Picture, Report, Result
from attncheck.results.store import load_report
from attncheck.results.summary import finish

TENSORS = {"forward": ["out"], "lse": ["lse"], "backward": ["dq", "dk", "dv"]}
FAULTS = [
    lambda case: case.kv_len % 64 != 0 and case.causal == "none",
    lambda case: case.group > 1 and case.dim == 256,
    lambda case: case.q_len > case.kv_len and case.causal == "bottom_right",
    lambda case: case.seed % 50 == 0,  # no selector fits: the search's worst case
]
PICTURE = Picture("error", "out", "query", "channel", (64, 64), ["0" * 60 + "3579"] * 64)
# Runs after the page's own script. Reading a height makes the browser lay the page out.
PROBE = """
document.body.offsetHeight;
const ready = performance.now(), box = document.querySelector("input");
if (box) { box.value = "dim=64 causal"; box.dispatchEvent(new Event("input", { bubbles: true })); }
document.body.offsetHeight;
document.title = `timed ${ready} ${performance.now() - ready}`;
"""


def random_case(rng, seed):
    q_len, kv_len = (rng.choice([rng.randint(1, 4096), 2 ** rng.randint(6, 12)]) for _ in range(2))
    return Case(
        dtype=rng.choice(["fp16", "bf16", "fp32"]),
        q_len=q_len,
        kv_len=kv_len,
        heads=4,
        kv_heads=rng.choice([1, 2, 4]),
        dim=rng.choice([32, 64, 128, 256]),
        causal=rng.choice(["none", "top_left", "bottom_right"]),
        softcap=rng.choice([0.0, 30.0]),
        storage=rng.choice(["dense", "packed", "padded"]),
        seed=seed,
    )


def made_up(results, backends):
    rng = random.Random(0)
    cases = [random_case(rng, seed) for seed in range(-(-results // (backends * len(TENSORS))))]
    infos = [BackendInfo(f"kernel-{number}", f"kernel-{number}") for number in range(backends)]
    listed = []
    for number, info in enumerate(infos):
        for case in cases:
            for position, (check, tensors) in enumerate(TENSORS.items()):
                ok = not FAULTS[(number + position) % len(FAULTS)](case)
                error, sigmas = rng.uniform(1, 2) * (1e-3 if ok else 0.1), rng.uniform(1, 2) * (2 if ok else 200)
                measured = Measurement(ok, error, error / 9, 2e-3, error / 2e-3, 0.7, sigmas, sigmas, 0.999, 1e-5)
                result = Result(info.name, case.id, check, "pass", measurements=dict.fromkeys(tensors, measured))
                if not ok:
                    result.status, result.reason = "fail", f"{tensors[0]} is {sigmas:.0f}x its rounding budget"
                    result.pictures = [PICTURE] if case.seed < 100 else []
                listed.append(result)
    return Report(backends=infos, results=listed[:results])


def seconds(step):
    start = time.perf_counter()
    value = step()
    return time.perf_counter() - start, value


def page_seconds(chromium, page, folder):
    """Until the page is laid out, and for one change of a filter."""
    allowed = base64.b64encode(hashlib.sha256(PROBE.encode()).digest()).decode()
    page = page.replace("script-src ", f"script-src 'sha256-{allowed}' ", 1) + f"<script>{PROBE}</script>"
    (folder / "timed.html").write_text(page, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tempfile.mkdtemp(dir=folder)}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [chromium, *flags, "--dump-dom", (folder / "timed.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return [float(text) / 1000 for text in re.search(r"<title>timed (\S+) ([^<]+)", dom).groups()]


def measure(report, folder):
    rows = {}
    rows["finish"], report = seconds(lambda: finish(report))
    ids.case_of.cache_clear()
    rows["write_report, all four files"], _ = seconds(lambda: write_report(report, folder))
    rows["  findings"], _ = seconds(lambda: with_findings(replace(report, findings=[])))
    for module in (junit, markdown, html):
        name = module.__name__.rpartition(".")[2]
        rows[f"  {name}"], _ = seconds(lambda module=module: module.render(report))
    rows["load_report"], loaded = seconds(lambda: load_report(folder))
    rows["diff"], _ = seconds(lambda: diff(report, loaded))
    peer, _ = seconds(lambda: json.loads((folder / "report.json").read_bytes()))

    print(f"{len(report.results):,} results, {len(report.backends)} backends, {len(report.findings)} findings")
    for name, took in {"json.loads of report.json": peer, **rows}.items():
        print(f"{name:<30}{took:7.2f} s {took / peer:6.1f}x")
    for path in sorted(folder.iterdir()):
        print(f"{path.name:<30}{path.stat().st_size / 1e6:7.2f} MB")
    if chromium := shutil.which("chromium"):
        empty, _ = page_seconds(chromium, "<!doctype html><title></title><body>", folder)
        ready, filtering = page_seconds(chromium, (folder / "report.html").read_text(encoding="utf-8"), folder)
        print(f"{'page ready in Chromium':<30}{ready:7.2f} s {ready / empty:6.1f}x an empty page")
        print(f"{'one change of a filter':<30}{filtering:7.2f} s")
    else:
        print("no chromium on PATH: the page was not timed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=100_000)
    parser.add_argument("--backends", type=int, default=18)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(made_up(options.results, options.backends), Path(folder))


if __name__ == "__main__":
    main()
