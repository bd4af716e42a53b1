"""Makes a simulator profile for your own card, from its data sheet or from the GPU suite's output.

docs/own-card.md says how, and what error to expect.
"""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path

from batchline.checks import SettingError
from batchline_lab.simulation.hardware import Hardware, load_hardware
from helpers.data_sheets import REFERENCE_CARDS, DataSheet, profile_from_sheet
from helpers.suite_profile import Suite, read_suite, with_suite_timings

USABLE_SHARE = 0.99  # of a card's nominal memory, as on the H100


def make_profile(options: argparse.Namespace) -> Hardware:
    references = [load_hardware(card) for card in REFERENCE_CARDS]
    if options.suite is None:
        return profile_from_sheet(
            name=options.name or options.profile.stem,
            sheet=_data_sheet(options, references, suite=None),
            references=references,
        )
    suite = read_suite(options.suite)
    sheet = _data_sheet(options, references, suite)
    scaled = profile_from_sheet(options.name or suite.device, sheet, references)
    return with_suite_timings(scaled, suite)


def _data_sheet(
    options: argparse.Namespace, references: list[Hardware], suite: Suite | None
) -> DataSheet:
    """A flag replaces what the suite measured."""
    figures: dict[str, float | None] = {}
    if suite is not None:
        figures["--memory-gb"] = suite.ceilings.memory_bytes
        figures["--bandwidth-gb-s"] = suite.peak_bandwidth(references)
        figures["--bf16-tflops"] = suite.peak_flops(references)

    def required(flag: str, stated: float | None, unit: float) -> float:
        value = figures.get(flag) if stated is None else stated * unit
        if value is None:
            raise SettingError(f"{flag} is needed: take it from the card's data sheet")
        return value

    peak_flops = {"bf16": required("--bf16-tflops", options.bf16_tflops, unit=1e12)}
    if options.fp8_tflops is not None:
        peak_flops["fp8"] = options.fp8_tflops * 1e12
    return DataSheet(
        memory_bytes=int(required("--memory-gb", options.memory_gb, unit=USABLE_SHARE * 2**30)),
        peak_flops=peak_flops,
        peak_bandwidth=required("--bandwidth-gb-s", options.bandwidth_gb_s, unit=1e9),
        link_bandwidth=None if options.link_gb_s is None else options.link_gb_s * 1e9,
    )


def _within(least: float, most: float) -> Callable[[str], float]:
    """Wide enough for any card, and narrow enough to catch a figure in another unit."""

    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least:g} to {most:g}")
        return float(text)

    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=Path, help="the JSON file to write")
    parser.add_argument("--name", help="by default the suite's device, or else the file's name")
    parser.add_argument("--suite", type=Path, help="the --out folder of bench/gpu_suite.py")
    parser.add_argument("--memory-gb", type=_within(1, 4096), help="as sold: 80 for an H100")
    parser.add_argument("--bandwidth-gb-s", type=_within(20, 1e5), help="of its memory")
    parser.add_argument("--bf16-tflops", type=_within(1, 1e5), help="without sparsity")
    parser.add_argument("--fp8-tflops", type=_within(1, 1e5), help="if it computes in FP8")
    parser.add_argument(
        "--link-gb-s",
        type=_within(4, 1e5),
        help="to the other GPUs, one way. Without it, tensor_parallel is refused",
    )
    options = parser.parse_args()
    try:
        profile = make_profile(options)
        options.profile.parent.mkdir(parents=True, exist_ok=True)
        profile.save(options.profile)
    except (SettingError, OSError) as error:
        parser.error(str(error))
    print(f"The profile describes {profile.source}.")
    print(f"Use it with: executor=sim hardware.path={shlex.quote(str(options.profile))}")


if __name__ == "__main__":
    main()
