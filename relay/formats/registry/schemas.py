"""The schemas that a process knows. A lookup does no I/O, so it may happen inside a database transaction."""

import importlib
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from relay.config import RegistrySettings
from relay.errors import ConfigError, RegistryUnavailable
from relay.formats.base import SchemaNeeded
from relay.formats.registry.codec import Codec

_SUBJECT_MAX_AGE = 10.0
_REFUSAL_MAX_AGE = 2.0
_CONFIRMED_FOR = 1.0  # so that a flood of misfits costs one request a second
_WANTED_FOR = 30.0
_LONGEST_REFRESH = 10.0


class Subject(NamedTuple):
    """Asks for a subject's latest schema, or for its `oldest`."""

    name: str
    oldest: bool = False


Request = int | Subject  # a number is a schema's id


class UnusableSchema(Exception):
    """The registry has answered, but it has no such schema, or one that cannot be read."""


class _Answer(NamedTuple):
    """A request's codec, or why it has none."""

    codec: Codec | None
    refusal: str
    at: float


class Schemas:
    """Shared by a process's threads. Each change is one dictionary operation, so it needs no lock."""

    def __init__(self, settings: RegistrySettings) -> None:
        try:
            client = importlib.import_module("relay.formats.registry.client")
        except ImportError as error:
            raise ConfigError(
                f"a schema registry needs the [registry] extra ({error.name} is missing).",
                setting="registry.url",
                fix="In a clone of the project, run: pip install '.[registry]'",
            ) from None
        self._client = client.RegistryClient(settings)
        self._answers: dict[Request, _Answer] = {}
        self._wanted: dict[Request, float] = {}  # asked for in vain, and when
        self._doubted: set[Request] = set()  # a payload did not fit, and nothing was fetched since
        self._confirmed: dict[Request, _Answer] = {}  # by the first fetch after that
        self.failure: str | None = None  # while it is set, only `refresh` asks the registry
        self._failed_at = 0.0
        self.last_missed = float("-inf")  # when a schema was last needed during a failure

    def get(self, request: Request) -> Codec:
        """Raises SchemaNeeded if the registry must be asked first, or UnusableSchema."""
        answer = self._answers.get(request)
        if answer and answer.codec:
            return answer.codec
        now = self._wanted[request] = time.monotonic()
        if answer and now - answer.at <= 2 * _REFUSAL_MAX_AGE:
            raise UnusableSchema(answer.refusal)
        raise self._needed(partial(self._fetch_unless_answered, request, now))

    def confirm_latest(self, subject: Subject, codec: Codec) -> None:
        """Comes before a payload is parked for not fitting `codec`. Raises SchemaNeeded to have the registry asked.

        The payload may be for a version that was registered a moment ago, so no routine fetch is recent enough.
        """
        now, confirmed = time.monotonic(), self._confirmed.get(subject)
        if not (confirmed and confirmed.codec is codec and now - confirmed.at <= _CONFIRMED_FOR):
            self._wanted[subject] = now
            self._doubted.add(subject)
            raise self._needed(partial(self._confirm, subject))

    def _needed(self, fetch: Callable[[], None]) -> SchemaNeeded:
        if self.failure:
            self.last_missed = time.monotonic()
        return SchemaNeeded(self.failure, fetch)

    def _confirm(self, subject: Subject) -> None:
        if subject in self._doubted:
            self._fetch_unless_down(subject)

    def _fetch_unless_answered(self, request: Request, since: float) -> None:
        answer = self._answers.get(request)
        if not (answer and answer.at >= since):
            self._fetch_unless_down(request)

    def _fetch_unless_down(self, request: Request) -> None:
        if (
            self.failure and time.monotonic() - self._failed_at < _WANTED_FOR
        ):  # longer, nothing calls `refresh`
            self._wanted[request] = self.last_missed = time.monotonic()
            raise RegistryUnavailable(self.failure)
        self.fetch(request)

    def fetch(self, request: Request) -> None:
        """Blocks. Raises RegistryUnavailable."""
        confirms = request in self._doubted
        try:
            codec = self._client.codec(request)
        except UnusableSchema as error:
            answer = _Answer(None, str(error), time.monotonic())
        except RegistryUnavailable as error:
            self.failure, self._failed_at = str(error), time.monotonic()
            raise
        else:
            answer = _Answer(codec, "", time.monotonic())
            self._wanted.pop(request, None)
        self._answers[request] = answer
        if confirms:
            self._confirmed[request] = answer
            self._doubted.discard(request)

    def refresh(self) -> None:
        """Fetches what was asked for in vain, and subjects' new versions. Raises RegistryUnavailable if any failed."""
        deadline, failure = time.monotonic() + _LONGEST_REFRESH, None
        for request in self._due():
            try:
                self.fetch(request)
            except RegistryUnavailable as error:
                failure = error
                if request in self._wanted:  # to the back, in case the trouble is this schema's own
                    self._wanted[request] = self._wanted.pop(request, 0)
            if time.monotonic() > deadline:
                break
        if failure:
            raise failure
        self.failure = None

    def _due(self) -> list[Request]:
        now, answers = time.monotonic(), self._answers.copy()
        for request, at in self._wanted.copy().items():
            if now - at > _WANTED_FOR:
                self._wanted.pop(request, None)
                if request in answers and not answers[request].codec:
                    self._answers.pop(request, None)
        wanted = [
            r for r in self._wanted.copy() if r not in answers or now - answers[r].at > _REFUSAL_MAX_AGE
        ]
        return wanted + [
            request
            for request, answer in sorted(answers.items(), key=lambda item: item[1].at)
            if isinstance(request, Subject) and answer.codec and now - answer.at > _SUBJECT_MAX_AGE
        ]


@cache
def schemas_of(settings: RegistrySettings) -> Schemas:
    """Raises ConfigError if the settings name no registry, or the extra is not installed."""
    if not settings.url:
        raise ConfigError(
            'the format "registry" needs a schema registry.',
            setting="registry.url",
            fix='Set it, as in "https://registry:8081".',
        )
    return Schemas(settings)
