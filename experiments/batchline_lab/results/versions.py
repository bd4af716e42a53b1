"""Which stored points may be compared: those that ran with the same code, files and machine."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from batchline_lab.results.axes import flatten, group_of
from batchline_lab.results.record import Config, PointRecord

# A digest of each thing besides the settings that decides a point's figures, by a name that a
# message can show. After a "#", a name tells apart two readings of one file.
Inputs = dict[str, str]

OWN_PACKAGES = ("batchline", "batchline_kernels", "batchline_lab")
OWN_CODE = "Batchline's code"
PRESENTATION = ("wandb", "plots")  # these settings change no figure
MAX_LISTED = 5


def digest(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def inputs_of(records: Iterable[PointRecord]) -> Inputs:
    """Merge the inputs of points that may be compared."""
    inputs: Inputs = {}
    for record in records:
        inputs |= record.get("inputs", {OWN_CODE: "not recorded"})
    return inputs


def conflicts(known: Inputs, inputs: Inputs) -> list[str]:
    return [name for name, content in inputs.items() if known.get(name, content) != content]


def listed(names: Sequence[str]) -> str:
    shown = list(dict.fromkeys(name.rpartition("#")[0] or name for name in names))
    if len(shown) > MAX_LISTED:
        shown[MAX_LISTED:] = [f"{len(shown) - MAX_LISTED} more"]
    *first, last = shown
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
    all_settings = [_deciding_settings(record) for record in records]
    shared = sorted(set.intersection(*map(set, all_settings)))
    versions: list[Version] = []
    for record, settings in zip(records, all_settings, strict=True):
        kind = digest(
            [[settings[name] for name in shared], record["config"].get("policy_args", {})]
        )
        if not any(version.admit(record, settings, kind) for version in versions):
            versions.append(Version())
            versions[-1].admit(record, settings, kind)
    return [version.records for version in versions]


def _deciding_settings(record: PointRecord) -> Config:
    settings = flatten(record["config"])
    return {name: value for name, value in settings.items() if group_of(name) not in PRESENTATION}
