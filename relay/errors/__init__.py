"""Errors, sorted by the reaction that they need."""

EXIT_FAILURE = 1
EXIT_ATTENTION = 3
EXIT_CONFIG = 78


class RelayError(Exception):
    """Ends the command. Its text is made of its fields, which `relay doctor` reads one by one.

    `setting` is the key that is wrong, `fix` says what to do about it, and `sql` is statements to run for that.
    `see_doctor` is a last sentence that points to `relay doctor`, which doctor itself leaves out.
    """

    exit_code = EXIT_FAILURE

    def __init__(
        self,
        cause: str,
        *,
        setting: str | None = None,
        fix: str | None = None,
        sql: str | None = None,
        see_doctor: str | None = None,
    ) -> None:
        self.cause, self.setting, self.fix, self.sql = cause, setting, fix, sql
        super().__init__(
            " ".join(filter(None, [self.explanation, see_doctor])) + (f"\n\n{sql}\n" if sql else "")
        )

    @property
    def problem(self) -> str:
        """The setting and the cause, without the advice. A cause may begin with the setting's name itself."""
        if self.setting and not self.cause.startswith(f"{self.setting} "):
            return f"{self.setting}: {self.cause}"
        return self.cause

    @property
    def explanation(self) -> str:
        """The problem and its fix, as `relay doctor` shows them."""
        return f"{self.problem} {self.fix}" if self.fix else self.problem


class ConfigError(RelayError):
    """Bad configuration. It ends a command or a starting daemon; a daemon that has worked treats it as an outage."""

    exit_code = EXIT_CONFIG


class InvalidSettings(ConfigError):
    """Every setting that failed validation, one on each line of the text."""

    def __init__(self, errors: list[ConfigError]) -> None:
        super().__init__("\n".join(map(str, errors)))
        self.errors = errors


class Refusal(RelayError):
    """Bad configuration that shows only while running. It ends the daemon, because waiting cannot fix it."""

    exit_code = EXIT_CONFIG


class Unavailable(Exception):
    """Something that the work needs is down. No event is blamed: the work is tried again later."""


class KafkaUnavailable(Unavailable):
    """Kafka did not answer a request, or refused it."""


class RegistryUnavailable(Unavailable):
    """The schema registry did not answer a request, or refused it."""


class BadEvent(Exception):
    """This event cannot be published or applied, and is to be parked."""
