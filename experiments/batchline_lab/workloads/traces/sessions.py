"""Joins the rows of a session into turns, each of which adds to the prompts and answers so far."""

from collections import defaultdict
from itertools import pairwise

from batchline_lab.workloads.settings import NO_COLUMN
from batchline_lab.workloads.traces.table import BLANK, Column
from batchline_lab.workloads.traces.trace import TraceRequest


def group_sessions(column: Column) -> list[list[int]]:
    """Return each session's rows. A row without an id is a session of its own."""
    sessions: dict[str | int, list[int]] = defaultdict(list)
    for row, cell in enumerate(column.cells):
        sessions[row if cell in BLANK else str(cell)].append(row)
    return list(sessions.values())


def refuse_whole_prompts(
    column: Column, sessions: list[list[int]], requests: list[TraceRequest], has_dates: bool
) -> None:
    """Logs use aiperf's keys too, and there each row holds its whole prompt."""
    pairs = [(requests[one], requests[two]) for rows in sessions for one, two in pairwise(rows)]
    repeats_a_prefix = any(one.hashes and one.hashes[:1] == two.hashes[:1] for one, two in pairs)
    holds_the_history = all(
        two.time is not None and two.input_len >= one.input_len + (one.output_len or 0) > 0
        for one, two in pairs
    )
    if has_dates or repeats_a_prefix or holds_the_history:
        raise column.error(
            f"ambiguous: set workload.columns.session={column.number} if a session's later rows "
            f"hold only new tokens, or workload.columns.session={NO_COLUMN} if whole prompts"
        )


def join_turns(
    sessions: list[list[int]], requests: list[TraceRequest], delays_ms: list[float | None]
) -> list[TraceRequest]:
    # aiperf's delay comes before its turn. GenAI-Perf's comes after, so no last turn has one.
    is_after = all(delays_ms[rows[-1]] is None for rows in sessions) and any(
        delays_ms[rows[0]] is not None for rows in sessions
    )
    turns = []
    for rows in sessions:
        if all(requests[row].time is not None for row in rows):
            rows.sort(key=lambda row: requests[row].time or 0.0)
        first = requests[rows[0]]
        turns.append(first)
        for before, row in pairwise(rows):
            turn = requests[row]
            think_s = max(0.0, delays_ms[before if is_after else row] or 0.0) / 1000
            after_s = 0.0
            if turn.time is not None and first.time is not None:
                after_s = max(0.0, round(turn.time - first.time, 6))
            turns.append(turn._replace(time=first.time, think_s=think_s, after_s=after_s))
    return turns
