"""Says where the user's code failed: in one line for a listing, and as a traceback for `relay parked show`."""

import sysconfig
import traceback
from pathlib import Path
from types import CodeType, FrameType, TracebackType

from relay.errors.secrets import redact
from relay.errors.text import one_line, storable

_LONGEST_TRACEBACK = 8000
_LONGEST_PART = 2000  # a frame or a message, so that a long message does not push out the frames
_RELAY = f"{Path(__file__).parents[1]}/"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


def origin(error: BaseException, caller: CodeType) -> str:
    """The suffix " (at file:line)" for the last line of the user's own code that ran below `caller`, if any.

    That is the handler's package, and anything else outside Python's library and the installed packages.
    """
    frames = [
        (frame, line) for frame, line in traceback.walk_tb(_below(error, caller)) if _may_be_users(frame)
    ]
    for frame, line in reversed(frames):
        if not _is_installed(frame) or _package(frame) == _package(frames[0][0]):
            return f" (at {one_line(Path(frame.f_code.co_filename).name)}:{line})"
    return ""


def traceback_below(error: BaseException, caller: CodeType) -> str | None:
    """The traceback from the user's first frame on, without secrets or variables. A long one keeps its two ends."""
    if (start := _below(error, caller)) is None:
        return None
    try:
        parts = traceback.format_exception(type(error), error, start)
    except Exception:  # a handler's own class, whose attributes may raise
        parts = traceback.format_tb(start)
    # Secrets go first: one that was cut in two would no longer be found.
    text = "".join(_ends(storable(redact(part)), _LONGEST_PART) for part in parts)
    return _ends(text.rstrip(), _LONGEST_TRACEBACK)


def _below(error: BaseException, caller: CodeType) -> TracebackType | None:
    place = error.__traceback__
    while place and place.tb_frame.f_code is not caller:
        place = place.tb_next
    return place.tb_next if place else None


def _ends(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2]}\n...\n{text[-longest // 2 :]}"


def _may_be_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith(("<", _RELAY)) and (
        _is_installed(frame) or not file.startswith(_STANDARD_LIBRARY)
    )


def _is_installed(frame: FrameType) -> bool:
    return any(folder in frame.f_code.co_filename for folder in ("/site-packages/", "/dist-packages/"))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
