"""The payloads of saga commands and replies. docs/sagas.md describes them for participants in other languages."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from relay.errors import BadEvent

Action = Literal["do", "undo"]
Outcome = Literal["succeeded", "declined", "failed"]
Text = Annotated[str, Field(min_length=1, max_length=1024)]

AGGREGATE_TYPE = "saga"
REPLY_TYPE = "SagaReply"


class CommandAddress(BaseModel):
    """The fields that identify a command. Its reply repeats them."""

    saga: Text
    saga_id: Text
    step: Text
    action: Action
    attempt: int = Field(ge=1, lt=2**31)

    @classmethod
    def read(cls, payload: object) -> Self:
        kind = f"not a saga {'reply' if cls is Reply else 'command'}"
        if not isinstance(payload, dict):
            raise BadEvent(f"{kind}: the payload is not a JSON object")
        try:
            return cls.model_validate(payload)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise BadEvent(f"{kind}: {'; '.join(problems)}") from None


class Request(CommandAddress):
    """A command or a compensation."""

    key: Text
    undoes: Text | None = None
    may_decline: bool
    reply_to: Text
    data: dict[str, Any] = {}


class Reply(CommandAddress):
    """A participant's answer to a command or a compensation."""

    outcome: Outcome
    data: dict[str, Any] | None = None
    error: str | None = None


def idempotency_key(saga: str, saga_id: str, step: str, action: Action) -> str:
    return f"{saga}:{step}:{action}:{saga_id}"
