"""A failure in two forms: in full for the terminal, and without users' content for the files.

Batchline's own messages hold no content of a trace, which goes into an error's notes. Any other
message may quote a prompt or a file, so only its type is stored.
"""

import dis
import re
import traceback
from collections.abc import Iterator

from batchline.checks import SettingError
from batchline_lab.results.record import OWN_PACKAGES

WITHHELD = "(details on the terminal alone)"
RETURNED_VALUE = re.compile(r"(?<=, but returned ).*", re.DOTALL)  # by a policy's hook
MAX_PRINTED = 2000  # characters of a message or a note


def for_terminal(error: BaseException) -> str:
    message = str(error) if isinstance(error, SettingError) else f"{_kind(error)}: {error}"
    notes = [f"  {note}" for each in _chain(error) for note in getattr(each, "__notes__", ())]
    return "\n".join(_harmless(text) for text in dict.fromkeys([message, *notes]))


def stored_error(error: BaseException) -> str:
    if not isinstance(error, SettingError) or not _is_in_our_words(error):
        return f"{_kind(error)} {WITHHELD}"
    message = RETURNED_VALUE.sub(f"something else {WITHHELD}", str(error))
    for cause in _chain(error):
        if _is_in_our_words(cause):
            continue
        text = str(cause).strip()
        for quote in (repr(cause), text, " ".join(text.split()), text.partition("\n")[0]):
            if quote and quote in message:
                opening = message[: message.rindex(quote)]
                return f"{opening.removesuffix(_kind(cause) + ': ')}{_kind(cause)} {WITHHELD}"
    return message


def stored_traceback(error: BaseException) -> str:
    """List where each error of the chain was raised, with no message and no line of source."""
    lines = []
    for each in reversed(list(_chain(error))):
        for frame, line in traceback.walk_tb(each.__traceback__):
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {line}, in {code.co_name}')
        lines.append(_kind(each))
    return "\n".join(lines)


def _is_in_our_words(error: BaseException) -> bool:
    """Return whether a `raise` in Batchline made the error, and not a call like `float(text)`."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    package = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return package in OWN_PACKAGES and instruction == "RAISE_VARARGS"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those behind it, even ones that `from None` hides."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _kind(error: BaseException) -> str:
    return type(error).__name__


def _harmless(text: str) -> str:
    """Escape what a terminal would obey."""
    cut = text if len(text) <= MAX_PRINTED else f"{text[:MAX_PRINTED]}…"
    return "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in cut
    )
