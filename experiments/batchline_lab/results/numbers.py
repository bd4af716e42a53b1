"""Figures as they are printed."""

from batchline_lab.results.point_result import PointResult


def rounded(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value >= 0.01 else f"{value:.2g}"


def figure_text(result: PointResult, metric: str) -> str:
    value = result.metrics.get(metric)
    if value is None:
        return "-"
    is_bound = metric.startswith("capacity_rps") and result.capacity_is_upper_bound
    return f"<= {rounded(value)}" if is_bound else rounded(value)


def with_interval(result: PointResult, metric: str, unit: str) -> str:
    text = f"{figure_text(result, metric)} {unit}"
    interval = result.interval(metric)
    if interval is None:
        return text
    return f"{text} (95%: {rounded(interval.low)} to {rounded(interval.high)})"
