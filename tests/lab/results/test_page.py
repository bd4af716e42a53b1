import base64
import hashlib
import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from batchline_lab.results import page as report_page
from batchline_lab.results.store import Store
from batchline_lab.results.table import build_table
from support.sweeps import SIMULATED, column, stored_points, sweep, table

MARKUP = "</script><b id=mine>$x^$ &amp; {{7}}"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.elements = []  # each as (tag, attributes, the pieces of text up to the next tag)
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes), []))

    def handle_data(self, text):
        if self.elements:
            self.elements[-1][2].append(text)

    def texts(self, wanted):
        return ["".join(text).strip() for tag, _, text in self.elements if tag == wanted]

    def values(self, name):
        return [attributes[name] for _, attributes, _ in self.elements if name in attributes]

    @property
    def data(self):
        return json.loads(self.texts("script")[0])


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Two points that run and two that fail, with markup wherever a user can put it."""
    folder = tmp_path_factory.mktemp("report") / "<b id=mine>"
    overrides = [
        "workload.num_requests=40",
        f"case='{MARKUP}'",
        f"+policy_args.tag='{MARKUP}',plain",
        f"policy=continuous,'{MARKUP}'",
        "plots=true",
    ]
    assert sweep(folder, *SIMULATED, *overrides) == 1
    return folder


def test_users_text_stays_text(out):
    page = Page(out)
    assert "mine" not in page.values("id")
    assert page.texts("h1") == ["<b id=mine>"]
    assert page.texts("td").count(MARKUP) == 4
    assert MARKUP in page.texts("dd")
    assert MARKUP in page.texts("pre")[0]
    errors = [error for error in column(out, "error") if error]
    assert MARKUP in errors[0]
    assert errors[0] in page.texts("td")


def test_the_page_holds_its_plots_and_can_load_nothing(out):
    page = Page(out)
    images = [base64.b64decode(source.partition(",")[2]) for source in page.values("src")]
    plots = ("throughput_latency.png", "heat_maps.png")
    assert images == [(out / plot).read_bytes() for plot in plots]
    assert page.values("href") == ["data:,"]
    policy = next(content for content in page.values("content") if "default-src 'none'" in content)
    script = re.search(r"<script>(.*)</script>", (out / "report.html").read_text("utf-8"), re.S)[1]
    assert base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() in policy


def test_the_table_and_timelines_are_those_of_the_records(out):
    page = Page(out)
    rows = table(out)
    assert page.values("data-point") == column(out, "point")
    assert len(page.texts("td")) == len(rows) * len(page.texts("th"))
    for row, timeline in zip(rows, page.data["timelines"], strict=True):
        if row["status"] != "ok":
            assert timeline is None
            continue
        assert f"{float(row['output_throughput']):.7g}" in page.values("data-n")
        low, high = (float(row[f"output_throughput_{end}"]) for end in ("low", "high"))
        assert f"{low:,.0f} to {high:,.0f}" in page.texts("small")
        assert timeline["steps"] == int(row["steps"])
        assert max(timeline["peaks"]["Requests running"]) == int(row["peak_running"])
        assert timeline["end_s"][-1] == pytest.approx(float(row["duration"]), abs=1e-3)


def test_one_slow_step_in_a_long_run_stays_in_sight(out):
    (point, *_) = column(out, "point")
    steps = {name: np.zeros(500_000) for name in Store(out).columns(point, "steps")}
    steps["model_s"][123_457] = 2
    peaks = report_page.binned(steps, max_bins=500)["peaks"]["Step time (ms)"]
    assert peaks == [0] * 123 + [2000] + [0] * 376


def test_the_points_of_a_large_sweep_share_a_fixed_number_of_bins(out, monkeypatch):
    monkeypatch.setattr(report_page, "BINS_IN_PAGE", 500)
    ran = [result for result in build_table(stored_points(out)) if result.ran]
    results = [replace(ran[0], best=True), *[replace(ran[1], best=False)] * 49]
    best, *others = report_page.timelines_of(Store(out), results)
    assert {len(timeline["start_s"]) for timeline in others} == {10}
    assert len(best["start_s"]) == best["steps"] > 10


def test_damaged_records_cost_only_their_timeline(out, tmp_path):
    result = build_table(stored_points(out))[0]
    whole = (Store(out).folder(result.point) / "steps.npz").read_bytes()
    folder = Store(tmp_path).folder(result.point)
    folder.mkdir(parents=True)
    for length in (0, 10, len(whole) // 2):
        (folder / "steps.npz").write_bytes(whole[:length])
        assert report_page.timelines_of(Store(tmp_path), [result]) == [None]


def test_a_sweep_without_plots_ends_with_its_report(tmp_path, capsys):
    assert sweep(tmp_path, *SIMULATED, "workload.num_requests=2") == 0
    printed = capsys.readouterr().out
    assert printed.endswith(f"Report: {tmp_path / 'report.html'}\n")
    page = Page(tmp_path)
    assert page.values("src") == []
    assert "Best: the only point" in page.texts("pre")[0]
    assert page.texts("pre")[0] in printed
