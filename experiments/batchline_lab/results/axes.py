"""Settings under the names that overrides use, and which of them a sweep varies."""

from collections.abc import Sequence

from batchline_lab.results.record import Config, PointRecord


def flatten(config: Config) -> Config:
    """`workload` names the group's option, and `workload.rate` a setting within it."""
    flat: Config = {}
    for key, value in config.items():
        if not isinstance(value, dict):
            flat[key] = value
            continue
        section = dict(value)
        if "name" in section and key != "policy_args":
            flat[key] = section.pop("name")
            published = section.pop("published", None)
            if published not in (None, section.get("path")):  # the user replaced the path
                flat[key] = section["path"]
        for name, setting in section.items():
            if isinstance(setting, dict) and key != "policy_args":
                flat.update({f"{key}.{name}.{inner}": item for inner, item in setting.items()})
            else:
                flat[f"{key}.{name}"] = setting
    return flat


def swept_axes(records: Sequence[PointRecord]) -> list[str]:
    """The settings that differ between points, less those that follow from a group or a case."""
    points = [flatten(record["config"]) for record in records]
    varied = {}
    for name in dict.fromkeys(name for point in points for name in point):
        values = [repr(point.get(name)) for point in points]
        if len(set(values)) > 1:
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
    """As an override would spell it."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
