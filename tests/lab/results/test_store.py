from batchline_lab.results.store import write_rows
from support.sweeps import table


def test_text_stays_text_in_a_csv(tmp_path):
    write_rows(tmp_path / "results.csv", [{"text": '=cmd("x"),\nb', "number": -1.5}])
    assert table(tmp_path) == [{"text": '\'=cmd("x"),\nb', "number": "-1.5"}]
