"""Says where the user's code failed: in one line for a listing, and as a traceback for `relay parked show`."""

import sysconfig
import traceback
from itertools import dropwhile
from pathlib import Path
from types import CodeType, FrameType

from relay.errors.secrets import redact
from relay.errors.text import storable

_LONGEST_TRACEBACK = 8000
_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parents[1]}/",
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
)


def origin(error: BaseException, caller: CodeType) -> str:
    """ " (at file:line)" for the last line of the user's own code that ran below `caller`, or "".

    That is the handler's package, and anything else outside Python's library and the installed packages.
    """
    frames = list(dropwhile(lambda f: f[0].f_code is not caller, traceback.walk_tb(error.__traceback__)))[1:]
    own = [
        f" (at {Path(frame.f_code.co_filename).name}:{line})"
        for frame, line in frames
        if _package(frame) == _package(frames[0][0]) != "relay"
        or not frame.f_code.co_filename.startswith(_NOT_THE_USERS)
    ]
    return own[-1] if own else ""


def traceback_below(error: BaseException, caller: CodeType) -> str | None:
    """The traceback from the user's first frame on, without secrets. A long one keeps its two ends."""
    place = error.__traceback__
    while place and place.tb_frame.f_code is not caller:
        place = place.tb_next
    if place is None:
        return None
    text = storable(redact("".join(traceback.format_exception(type(error), error, place.tb_next)).rstrip()))
    half = _LONGEST_TRACEBACK // 2
    return text if len(text) <= _LONGEST_TRACEBACK else f"{text[:half]}\n...\n{text[-half:]}"


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
