"""Judges the field set, and prints a Markdown table: python benchmarks/field_set/run.py SITE OUT [NAME ...].

SITE is the folder that fetch.py filled. Each function is run on a suite with `--write-contract`. The script of each
bug is then run by itself, and a function without bugs runs the suite once more under its contract.
OUT gets a folder for each function.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TABLES = tomllib.loads((Path(__file__).parent / "table.toml").read_text(encoding="utf-8"))
JUDGED = ("pass", "fail", "error", "crash", "timeout")
TIMED_OUT = "timed out"


def execute(command, log, site, deadline):
    """Returns the command's exit status."""
    path = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    if time.monotonic() > deadline:
        return TIMED_OUT
    command = [sys.executable, *map(str, command)]
    with log.open("w", encoding="utf-8") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
        try:
            return process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.terminate()  # which leaves a partial report
            process.wait()
            return TIMED_OUT


def judge(name, backend, arguments, deadline):
    """Returns the function's row of the table, which is saved in its folder too."""
    folder, started = arguments.out / name, time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    contract = folder / "contract.toml"
    run = ["-m", "attncheck", "run", "--backend", backend, "--config", arguments.config, "--workers", arguments.workers]
    run += ["--diagnosis-seconds", arguments.diagnosis_seconds, *TABLES["options"].get(name, ())]

    def step(label, *command):
        return execute(command, folder / f"{label}.txt", arguments.site, deadline)

    row = {"name": name, "status": step("first", *run, "--out", folder / "first", "--write-contract", contract)}
    row["seconds"] = round(time.monotonic() - started)
    if row["status"] in (0, 1):
        report = json.loads((folder / "first" / "report.json").read_text(encoding="utf-8"))
        row["judged"] = sum(result["status"] in JUDGED for result in report["results"])
        row["limits"] = [each["selector"] for each in report["findings"] if each["kind"] == "limit"]
        row["bugs"] = []
        for index, bug in enumerate(each for each in report["findings"] if each["kind"] == "bug"):
            script = bug["example"].get("script")
            status = step(f"script{index}", folder / "first" / script) if script else "no script"
            selector = bug["selector"] or ("every case" if bug.get("isolated") else "not isolated")
            row["bugs"].append({"selector": selector, "cause": bug["cause"], "script": status})
        if not row["bugs"]:
            row["held"] = step("held", *run, "--out", folder / "held", "--contract", contract)
    (folder / "row.json").write_text(json.dumps(row), encoding="utf-8")
    return row


def table_line(row):
    bugs = [f"`{bug['selector']}` (script: {bug['script']})" for bug in row.get("bugs", ())]
    cells = (row["name"], row["status"], row["seconds"], row.get("judged", ""), len(row.get("limits", ())))
    return "| " + " | ".join(map(str, (*cells, "; ".join(bugs).replace("|", "\\|"), row.get("held", "")))) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("site", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", help="of the table's functions; by default, all of [field]")
    parser.add_argument("--config", default="quick")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="functions that are judged at once")
    parser.add_argument("--workers", type=int, default=1, help="for each function")
    parser.add_argument("--diagnosis-seconds", type=float, default=30, help="as for `attncheck run`")
    parser.add_argument("--seconds", type=float, default=3600, help="for all of it")
    arguments = parser.parse_intermixed_args()
    backends = TABLES["field"] | TABLES["serving"]
    if unknown := [name for name in arguments.names if name not in backends]:
        parser.error(f"table.toml has no {', '.join(unknown)}")
    deadline = time.monotonic() + arguments.seconds
    print("| Function | Exit | Seconds | Judged | Limits | Bugs | Exit under its contract |\n" + "|---" * 7 + "|")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        names = arguments.names or TABLES["field"]
        for row in pool.map(lambda name: judge(name, backends[name], arguments, deadline), names):
            print(table_line(row), flush=True)


if __name__ == "__main__":
    main()
