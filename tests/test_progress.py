"""Progress lines."""

from types import SimpleNamespace

from histoslam.utils import parallel


def test_remaining_time_ignores_the_slow_first_item(monkeypatch, capsys):
    times = iter([0, 600, 610, 620])  # start-up takes ten minutes, and an item ten seconds
    monkeypatch.setattr(parallel, "time", SimpleNamespace(monotonic=lambda: next(times)))
    assert list(parallel.report_progress("abc", 3, "Work")) == ["a", "b", "c"]
    assert capsys.readouterr().out == "Work: 2/3, about 0:00:10 left\nWork: 3/3 in 0:10:20\n"
