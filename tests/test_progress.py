import time

from attncheck.commands import progress


def test_a_log_gets_lines_during_a_search_that_reports_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    logged, deadline = "", time.monotonic() + 30
    with progress.Progress("quick") as shown:
        shown.searching("finding the domain of mine")
        while logged.count("finding the domain of mine") < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
            logged += capsys.readouterr().err
    assert logged.count("finding the domain of mine") >= 2
