"""Errors, sorted by the reaction that they need."""

EXIT_FAILURE = 1
EXIT_ATTENTION = 3
EXIT_CONFIG = 78


class RelayError(Exception):
    """Ends the command. The message names the cause and the fix."""

    exit_code = EXIT_FAILURE


class ConfigError(RelayError):
    """Ends the command at start. Once a daemon has worked, it waits the same error out as an outage."""

    exit_code = EXIT_CONFIG


class Refusal(RelayError):
    """Bad configuration that shows only while running, and that waiting cannot mend."""

    exit_code = EXIT_CONFIG


class Unavailable(Exception):
    """Something that the work needs is down. No event is blamed: the work is tried again later."""


class KafkaUnavailable(Unavailable):
    pass


class BadEvent(Exception):
    """The event in hand cannot be carried, and is to be parked."""
