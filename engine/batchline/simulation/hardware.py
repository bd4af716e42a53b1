"""Hardware profiles and engine overheads: small files of coefficients that bench/calibrate.py fits."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from batchline.checks import SettingError, require_choice, require_integer, require_number
from batchline.simulation.operators import Roofline

PROFILE_FORMAT_VERSION = 1
PROFILES = Path(__file__).with_name("profiles")
ENGINE_OVERHEADS = PROFILES / "engines.json"
CARDS = ("h100", "a100", "rtx4090")
REQUIRED_OPERATORS = ("gemm", "prefill_attention", "decode_attention", "elementwise")


class Overhead(NamedTuple):
    """Seconds that an engine adds to a step's kernels."""

    per_step: float = 0.0
    per_sequence: float = 0.0


@dataclass(frozen=True)
class Hardware:
    name: str
    source: str  # whose kernels the coefficients describe
    memory_bytes: int
    peak_flops: dict[str, float]  # by weight dtype; for utilisation only, never for time
    peak_bandwidth: float
    element_bytes: int
    gemm_row_tile: int
    # REQUIRED_OPERATORS, and where measured: `<operator>_fp8`, `all_reduce_<GPUs>`, and
    # `decode_attention_mixed` for decodes that share their step with a prompt.
    operators: dict[str, Roofline]
    overheads: dict[
        str, Overhead
    ]  # by engine profile, where they differ from those in engines.json

    def save(self, path: Path) -> None:
        content = asdict(self) | {
            "operators": {name: _rounded(curve) for name, curve in self.operators.items()},
            "overheads": {name: _rounded(overhead) for name, overhead in self.overheads.items()},
        }
        path.write_text(
            json.dumps({"format_version": PROFILE_FORMAT_VERSION} | content, indent=1) + "\n"
        )


def _rounded(coefficients: Roofline | Overhead) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in coefficients._asdict().items()}


def load_hardware(card_or_path: str) -> Hardware:
    path = (
        PROFILES / f"{card_or_path}.json"
        if card_or_path in CARDS
        else Path(card_or_path).expanduser()
    )
    try:
        content = json.loads(path.read_bytes())
        if (version := content.pop("format_version")) != PROFILE_FORMAT_VERSION:
            raise ValueError(f"format_version {version} needs a newer Batchline")
        content["operators"] = {
            name: Roofline(**curve) for name, curve in content["operators"].items()
        }
        content["overheads"] = {
            name: Overhead(**numbers) for name, numbers in content["overheads"].items()
        }
        hardware = Hardware(**content)
        for name in ("memory_bytes", "element_bytes", "gemm_row_tile"):
            require_integer(name, getattr(hardware, name))
        for name in {*REQUIRED_OPERATORS, *hardware.operators}:
            for field, value in hardware.operators[name]._asdict().items():
                require_number(f"{name}.{field}", value, 1 if field == "sharpness" else 0)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise SettingError(
            f"hardware.path={card_or_path} is not a usable profile: {cause}"
        ) from None
    return hardware


def load_overhead(engine_profile: str, hardware: Hardware) -> Overhead:
    engines = json.loads(ENGINE_OVERHEADS.read_bytes())["engines"]
    require_choice("engine_profile", engine_profile, engines)
    return hardware.overheads.get(engine_profile, Overhead(**engines[engine_profile]))


def save_overheads(overheads: dict[str, Overhead], source: str) -> None:
    engines = {name: _rounded(overhead) for name, overhead in overheads.items()}
    content = {"format_version": PROFILE_FORMAT_VERSION, "source": source, "engines": engines}
    ENGINE_OVERHEADS.write_text(json.dumps(content, indent=1) + "\n")
