import pytest
from matplotlib.figure import Figure

from batchline_lab.results.plots.throughput_latency import number_points


@pytest.mark.parametrize(
    ("scale", "points", "labels"),
    [
        ("linear", [(1, 5), (1000, 9), (3, 5), (1, 9)], ["1, 3", "2", "4"]),
        ("log", [(1, 5), (1000, 9), (3, 5), (1, 9)], ["1", "2", "3", "4"]),
        ("linear", [(2, 2)] * 6, ["1, 2, 3, 4…"]),
    ],
)
def test_points_that_coincide_on_the_page_share_a_label(scale, points, labels):
    panel = Figure().subplots()
    panel.plot(*zip(*points, strict=True))
    panel.set_xscale(scale)
    number_points(panel, points)
    assert [text.get_text() for text in panel.texts] == labels
