"""The content of a point.json, the settings that a sweep varies, and which points compare.

Records are dictionaries, so that fields written by another release survive a rewrite.
docs/results.md describes the format.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NotRequired, TypedDict

from pydantic import JsonValue

from batchline_lab.measure.intervals import Spread
from batchline_lab.measure.metrics import Figures
from batchline_lab.results.provenance import Provenance

RESULTS_FORMAT_VERSION = 1

# A point's settings as they were given, which may be invalid.
Config = dict[str, JsonValue]
Status = Literal["ok", "failed"]

# A digest of each thing besides the settings that decides a point's figures, by a name that a
# message can show. After a "#", a name tells apart two readings of one file.
Inputs = dict[str, str]

OWN_PACKAGES = ("batchline", "batchline_kernels", "batchline_lab")
OWN_CODE = "Batchline's code"
PRESENTATION = ("wandb", "plots", "baseline")  # these settings change no figure
FREE_FORM = ("policy_args", "router_args")  # users choose the keys of these settings
BREAKDOWNS: tuple[Literal["replicas", "tenants"], ...] = ("replicas", "tenants")
MAX_LISTED = 5
BUSY = "not a timing (busy machine)"


class Facts(TypedDict, total=False):
    """How a point ran. A failed one has none."""

    timing: str  # "measured", "simulated", or why it is not a timing
    backend: str | None
    device: str
    # Of a simulated point. docs/simulator.md describes them.
    cost_model: str
    profile_source: str
    steps_overlap: bool
    expected_tpot_error: float | None
    expected_tpot_error_p90: float | None
    expected_ttft_error: float | None
    expected_ttft_error_p90: float | None
    outside_validation: str


class RunFields(TypedDict):
    """The part of a record that running the point fills in."""

    status: Status
    metrics: Figures
    repeats: list[Figures]
    facts: Facts
    notes: list[str]
    interval_runs: NotRequired[list[Figures]]  # further runs, which only give the intervals
    # A row of figures for each, from the first repeat.
    replicas: NotRequired[list[dict[str, object]]]
    tenants: NotRequired[list[dict[str, object]]]


class PointRecord(RunFields):
    format_version: int
    point: str
    error: str | None
    config: Config
    provenance: Provenance
    traceback: NotRequired[str]
    # Releases up to 42ae1b0 stored none of these.
    inputs: NotRequired[Inputs]
    launched_at: NotRequired[float]  # Unix time
    job: NotRequired[int]  # its place in that launch's grid
    command: NotRequired[list[str]]  # the overrides that the launch was given


def spread_of(record: PointRecord) -> Spread:
    if "interval_runs" not in record:  # an earlier release's repeats may not be independent
        return Spread()
    return Spread.of(
        repeats=record["repeats"],
        interval_runs=record["interval_runs"],
        is_real=record["facts"]["timing"] != "simulated",
        has_trace=flatten(record["config"]).get("workload.path") is not None,
    )


def to_json(record: PointRecord) -> bytes:
    return json.dumps(_finite(record), indent=1).encode()


def from_json(content: bytes) -> PointRecord:
    record: PointRecord = json.loads(content)
    return record


def _finite(value: object) -> object:
    """Replace NaN with null and infinity with text, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def flatten(config: Config) -> Config:
    """Flatten a config to the names that overrides use, such as `workload` and `workload.rate`."""
    flat: Config = {}
    for key, value in config.items():
        if not isinstance(value, dict):
            flat[key] = value
            continue
        section = dict(value)
        if "name" in section and key not in FREE_FORM:
            flat[key] = section.pop("name")
            published = section.pop("published", None)
            if published not in (None, section.get("path")):  # the user replaced the path
                flat[key] = section["path"]
        for name, setting in section.items():
            path = f"{key}.{name}"
            flat.update({path: setting} if key in FREE_FORM else _leaves(path, setting))
    return flat


def _leaves(path: str, setting: JsonValue) -> Iterator[tuple[str, JsonValue]]:
    if isinstance(setting, dict):
        for name, inner in setting.items():
            yield from _leaves(f"{path}.{name}", inner)
    else:
        yield path, setting


def swept_axes(records: Sequence[PointRecord]) -> list[str]:
    """Return the settings that differ between points, less those that a group or a case sets."""
    points = [flatten(record["config"]) for record in records]
    varied = {}
    for name in dict.fromkeys(name for point in points for name in point):
        values = [repr(point.get(name)) for point in points]
        if len(set(values)) > 1 and group_of(name) != "baseline":
            varied[name] = values

    def follows_from(name: str, parent: str) -> bool:
        if parent == name or parent not in varied:
            return False
        pairs = set(zip(varied[parent], varied[name], strict=True))
        return len(pairs) == len(set(varied[parent]))

    return [
        name
        for name in varied
        if not follows_from(name, "case") and not follows_from(name, group_of(name))
    ]


def group_of(name: str) -> str:
    return name.partition(".")[0]


def show(value: object) -> str:
    """Spell a value as an override would."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def spelling(value: object) -> str:
    """Spell a value so that `rate=2` and `rate=2.0` are one setting."""
    return show(int(value) if isinstance(value, float) and value.is_integer() else value)


def digest(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def deciding_settings(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in PRESENTATION}


def inputs_of(records: Iterable[PointRecord]) -> Inputs:
    """Merge the inputs of points that may be compared."""
    inputs: Inputs = {}
    for record in records:
        inputs |= record.get("inputs", {OWN_CODE: "not recorded"})
    return inputs


def conflicts(known: Inputs, inputs: Inputs) -> list[str]:
    return [name for name, content in inputs.items() if known.get(name, content) != content]


def capped(lines: Iterable[str], limit: int, rest: str) -> list[str]:
    """Keep the first `limit` lines, and put the number of any others into the template `rest`."""
    kept = list(lines)
    return kept if len(kept) <= limit else [*kept[:limit], rest.format(len(kept) - limit)]


def listed(names: Sequence[str]) -> str:
    shown = dict.fromkeys(name.rpartition("#")[0] or name for name in names)
    *first, last = capped(shown, MAX_LISTED, rest="{} more")
    return f"{', '.join(first)} and {last}" if first else last


class Version:
    """Points that agree on every input that they share, with no settings held twice."""

    def __init__(self) -> None:
        self.records: list[PointRecord] = []
        self._inputs: Inputs = {}
        self._settings: dict[str, list[Config]] = defaultdict(list)

    def admit(self, record: PointRecord, settings: Config, kind: str) -> bool:
        """Add the point if it fits. Only points of one `kind` can have the same settings."""
        inputs = inputs_of([record])
        if conflicts(self._inputs, inputs):
            return False
        for other in self._settings[kind]:  # two releases have different settings
            if all(other.get(name, value) == value for name, value in settings.items()):
                return False
        self.records.append(record)
        self._inputs |= inputs
        self._settings[kind].append(settings)
        return True


def split_versions(records: Sequence[PointRecord]) -> list[list[PointRecord]]:
    """Put each point into the first set that it fits, so the first points decide the first set."""
    all_settings = [flatten(deciding_settings(record["config"])) for record in records]
    shared = sorted(set.intersection(*map(set, all_settings)))
    versions: list[Version] = []
    for record, settings in zip(records, all_settings, strict=True):
        arguments = [record["config"].get(name, {}) for name in FREE_FORM]
        kind = digest([[settings[name] for name in shared], arguments])
        if not any(version.admit(record, settings, kind) for version in versions):
            versions.append(Version())
            versions[-1].admit(record, settings, kind)
    return [version.records for version in versions]
