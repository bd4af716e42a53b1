"""Compares two sweeps' output folders point by point, with paired 95% intervals."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from batchline.checks import SettingError
from batchline_lab.results.comparison import comparison_lines, comparison_rows
from batchline_lab.results.files import write_rows
from batchline_lab.results.folder import comparable_result, read_versions
from batchline_lab.results.matching import match_points
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.store import Store
from batchline_lab.results.versions import Inputs, conflicts, inputs_of, listed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path, help="the output_dir to compare against")
    parser.add_argument("second", type=Path, help="the output_dir with the change")
    parser.add_argument("--csv", type=Path, help="also write every metric's difference here")
    options = parser.parse_args(arguments)
    try:
        firsts, before = _timed_points(options.first)
        seconds, after = _timed_points(options.second)
        matching = match_points(firsts, seconds)
        if not matching.pairs:
            raise SettingError(f"no two points agree in {', '.join(matching.axes)}")
        if changed := conflicts(before, after):
            print(f"Changed: {listed(changed)}")
        print("\n".join(comparison_lines(matching)))
        if options.csv:
            write_rows(options.csv, comparison_rows(matching))
    except SettingError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(
            f"error: cannot write {options.csv or 'the output'}: {error.strerror}", file=sys.stderr
        )
        return 2
    return 0


def _timed_points(folder: Path) -> tuple[list[PointResult], Inputs]:
    store = Store(folder)
    latest, *earlier = read_versions(store)
    results = [comparable_result(store, record) for record in latest]
    timed = [result for result in results if result.is_timed]
    if not timed:
        raise SettingError(f"every point of {folder} failed, or is not a timing")
    if left_out := len(results) - len(timed):
        print(f"Left out of {folder}: {left_out} that failed or are not timings.")
    if left_out := sum(map(len, earlier)):
        print(f"Left out of {folder}: {left_out} from other code, files or machines.")
    return timed, inputs_of(latest)
