"""Rebuilds results.csv, the plots and the report from a sweep's stored points, and runs none."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from batchline.checks import SettingError
from batchline_lab.results.migrations import with_origins
from batchline_lab.results.point_result import PointResult
from batchline_lab.results.record import (
    PointRecord,
    conflicts,
    inputs_of,
    listed,
    swept_axes,
)
from batchline_lab.results.store import Store, read_versions
from batchline_lab.results.terminal import make_console
from batchline_lab.sweep.launch import using_folder
from batchline_lab.sweep.publish import SHOWN, draw_point, show_points


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the sweep's output_dir")
    store = Store(parser.parse_args(arguments).folder.expanduser())
    try:
        versions = read_versions(store)
        with using_folder(store.root):
            _show_versions(store, versions)
    except (SettingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _show_versions(store: Store, versions: list[list[PointRecord]]) -> None:
    for name in SHOWN:  # the sets may be numbered otherwise now
        for path in store.root.glob(f"earlier/[0-9]*/{name}"):
            path.unlink()
    latest, *earlier = versions
    for number, records in enumerate(earlier, start=1):
        changed = conflicts(inputs_of(latest), inputs_of(records))
        cause = listed(changed) if changed else "a file that they read"
        print(f"Earlier points, shown apart since {cause} changed:")
        _show(store, records, store.root / "earlier" / str(number))
        print()
    if earlier:
        print("The latest points:")
    _show(store, latest, store.root)


def _show(store: Store, records: list[PointRecord], folder: Path) -> None:
    console = make_console()
    records = with_origins(records)
    folder.mkdir(parents=True, exist_ok=True)
    show_points(store, records, folder, plots=True, console=console)
    axes = swept_axes(records)
    for result in map(PointResult.from_record, records):
        if result.ran:
            draw_point(store, result, result.describe(axes), console)
        else:
            console.print(f"Failed: {result.describe(axes) or result.point}: {result.error}")
