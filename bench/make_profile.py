"""Makes a simulator profile for your own GPU, from its data sheet or from the GPU suite's output.

docs/own-gpu.md says how, and what error to expect.
"""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path

from batchline.checks import SettingError
from batchline_lab.simulation.fitting.own_gpu import (
    REFERENCE_GPUS,
    DataSheet,
    Suite,
    profile_from_sheet,
    read_suite,
    with_suite_timings,
)
from batchline_lab.simulation.hardware import Hardware, load_hardware

USABLE_SHARE = 0.99  # of a GPU's nominal memory, as on the H100


def make_profile(options: argparse.Namespace) -> Hardware:
    references = [load_hardware(gpu) for gpu in REFERENCE_GPUS]
    suite = read_suite(options.suite) if options.suite else None
    name = options.name or (suite.device if suite else options.profile.stem)
    scaled = profile_from_sheet(name, _data_sheet(options, references, suite), references)
    return with_suite_timings(scaled, suite) if suite else scaled


def _data_sheet(
    options: argparse.Namespace, references: list[Hardware], suite: Suite | None
) -> DataSheet:
    """Return the data sheet from the flags, or from the suite where a flag is absent."""
    figures: dict[str, float | None] = {}
    if suite is not None:
        figures["--memory-gb"] = suite.ceilings.memory_bytes
        figures["--bandwidth-gb-s"], figures["--bf16-tflops"] = suite.sheet_figures(references)

    def required(flag: str, stated: float | None, unit: float) -> float:
        value = figures.get(flag) if stated is None else stated * unit
        if value is None:
            raise SettingError(f"{flag} is needed: take it from the GPU's data sheet")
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


def _within(low: float, high: float) -> Callable[[str], float]:
    """Return a parser of numbers in a range, which catches a figure in another unit."""

    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low:g} to {high:g}")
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
