"""The `call` handler: the user's function, which gets each event and no connection."""

from collections.abc import Callable
from typing import Any

from relay.errors import Unavailable
from relay.errors.text import describe
from relay.errors.tracebacks import origin, traceback_below
from relay.event import Event
from relay.inbox.handlers.usercode import HANDLER_CALL, HandlerInterrupted, call_function
from relay.inbox.outbound.endpoint import CallFailure, CallFault
from relay.postgres.errors import causes_of, is_temporary

# In the order in which they are looked for among an exception's causes. Some OSErrors are also ValueErrors.
_FAULTS = (
    (Unavailable | ConnectionRefusedError, CallFault.UNAVAILABLE),
    (OSError, CallFault.FAILED),
    (
        LookupError | ValueError | TypeError | AttributeError | ArithmeticError | AssertionError,
        CallFault.BAD_EVENT,
    ),
)


class FunctionEndpoint:
    """Calls `function(event)`, and sorts what it raises."""

    may_crash = True

    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self._function, self.timeout = function, timeout
        self.too_slow = f"the function did not return in time: handler_timeout is {timeout:g} s"

    def call(self, event: Event) -> None:
        try:
            call_function(self._function, event)
        except HandlerInterrupted:
            raise
        except BaseException as error:  # a function's sys.exit() must not end its thread
            raise CallFailure(
                _fault_of(error),
                describe(error) + origin(error, HANDLER_CALL),
                describe(error).partition(":")[0],
                traceback=traceback_below(error, HANDLER_CALL),
            ) from None


def _fault_of(error: BaseException) -> CallFault:
    if is_temporary(error):  # the function's own database
        return CallFault.UNAVAILABLE
    causes = list(causes_of(error))
    return next(
        (fault for kinds, fault in _FAULTS if any(isinstance(c, kinds) for c in causes)), CallFault.REFUSED
    )
