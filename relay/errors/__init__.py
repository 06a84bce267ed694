"""Errors, sorted by the reaction that they need."""

EXIT_FAILURE = 1
EXIT_ATTENTION = 3
EXIT_CONFIG = 78


class RelayError(Exception):
    """Ends the command. Its text is made of its fields, which `relay doctor` reads one by one.

    `setting` is the key that is wrong, `fix` says what to do about it, and `sql` is statements to run for that.
    """

    exit_code = EXIT_FAILURE

    def __init__(
        self, cause: str, *, setting: str | None = None, fix: str | None = None, sql: str | None = None
    ) -> None:
        self.cause, self.setting, self.fix, self.sql = cause, setting, fix, sql
        super().__init__(" ".join(filter(None, [self.problem, fix])) + (f"\n\n{sql}\n" if sql else ""))

    @property
    def problem(self) -> str:
        """The setting and the cause, without the advice."""
        return f"{self.setting}: {self.cause}" if self.setting else self.cause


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
