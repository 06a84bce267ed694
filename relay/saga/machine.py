"""A saga's transitions, as pure functions of its definition, its state, the time and one random number.

Only `on_timer` sends a command or ends a saga. Everything else makes the timer due, so the command line can
move a saga without an outbox. What keeps it right, whatever happens to the messages:

- One step is current, and a reply about any other changes nothing.
- A participant stores `succeeded` and `declined`, so either is the truth whichever attempt it answers.
- `failed` and silence prove nothing, since another attempt may yet succeed. Giving up undoes the step too.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from relay.saga.contract import Action, Reply
from relay.saga.definition import Saga, Step, is_past_pivot

Status = Literal["running", "compensating", "stuck", "completed", "compensated"]

FINISHED = ("completed", "compensated")
_LONGEST_BACKOFF = 300.0
_LONGEST_ERROR = 2000


@dataclass(frozen=True)
class State:
    """Where one saga stands: its current step, its direction and its timer."""

    status: Status = "running"
    action: Action = "do"
    position: int = 0  # of the current step; past either end of the list once only the ending is left
    attempt: int = 0  # how often its command was sent
    setbacks: int = 0  # its failures and timeouts since an operator last asked for a retry
    awaiting: bool = False  # whether due_at is a timeout, rather than the time to send
    due_at: datetime | None = None
    first_sent_at: datetime | None = None
    cause: str | None = None  # why it began to compensate
    error: str | None = None  # why it is stuck


class Note(NamedTuple):
    """A line of the timeline. `sent`, `completed` and `compensated` also stand for an event to emit."""

    what: str
    step: str | None = None
    action: Action | None = None
    attempt: int | None = None
    detail: str | None = None


class Transition(NamedTuple):
    """A saga's next state, and the lines that the change adds to its timeline."""

    state: State
    notes: list[Note]


def current_step(saga: Saga, state: State) -> Step | None:
    return saga.steps[state.position] if 0 <= state.position < len(saga.steps) else None


def may_decline(saga: Saga, state: State) -> bool:
    return state.action == "do" and not is_past_pivot(saga, state.position)


def on_timer(saga: Saga, state: State, now: datetime, chance: float) -> Transition:
    """Does all that is due. `chance`, from 0 to 1, is the backoff's jitter."""
    notes: list[Note] = []
    while state.due_at is not None and state.due_at <= now:
        step = current_step(saga, state)
        if step is None:
            ending: Status = "completed" if state.action == "do" else "compensated"
            state = replace(state, status=ending, due_at=None)
            notes.append(Note(ending, detail=state.cause))
        elif state.awaiting:
            why = f"no reply in {step.timeout:g} s"
            notes.append(_note("timed out", saga, state, why))
            state, more = _set_back(saga, state, why, now, chance)
            notes += more
        else:
            state = replace(
                state,
                attempt=state.attempt + 1,
                awaiting=True,
                due_at=now + timedelta(seconds=step.timeout),
                first_sent_at=state.first_sent_at or now,
            )
            notes.append(_note("sent", saga, state))
    return Transition(state, notes)


def on_reply(saga: Saga, state: State, reply: Reply, now: datetime, chance: float) -> Transition:
    step, error = current_step(saga, state), reply.error and reply.error[:_LONGEST_ERROR]
    note = Note(reply.outcome, reply.step, reply.action, reply.attempt, error)
    if step and state.attempt and (reply.step, reply.action) == (step.name, state.action):
        if reply.outcome == "succeeded":
            return Transition(_after_success(saga, state, now), [note])
        if reply.outcome == "declined" and may_decline(saga, state):
            return Transition(_after_decline(saga, state, error, now), [note])
        if state.awaiting and reply.attempt == state.attempt:
            state, notes = _set_back(saga, state, error or reply.outcome, now, chance)
            return Transition(state, [note._replace(what="failed"), *notes])
    return Transition(state, [note._replace(what="ignored", detail=f"late or repeated: {reply.outcome}")])


def halt(saga: Saga, state: State, why: str) -> Transition:
    """Makes a saga stuck. A late reply to its current step still moves it on."""
    step = current_step(saga, state)
    where = f"{'compensating ' * (state.action == 'undo')}{step.name}" if step else "ending"
    stuck = replace(state, status="stuck", awaiting=False, due_at=None, error=f"{where}: {why}")
    return Transition(stuck, [_note("stuck", saga, state, why)])


def retry(saga: Saga, state: State, now: datetime) -> Transition:
    """Gives a stuck saga's step all its retries again."""
    resumed = replace(state, status=_moving(state.action), setbacks=0, due_at=now, error=None)
    return Transition(resumed, [_note("retried", saga, state)])


def resolve(saga: Saga, state: State, *, succeeded: bool, reason: str, now: datetime) -> Transition:
    """Applies the outcome that an operator gives for a stuck saga's step."""
    after = _after_success(saga, state, now) if succeeded else _after_decline(saga, state, reason, now)
    detail = f"as {'succeeded' if succeeded else 'declined'}: {reason}"
    return Transition(after, [_note("resolved", saga, state, detail)])


def _set_back(saga: Saga, state: State, why: str, now: datetime, chance: float) -> Transition:
    """Handles a failure or a timeout: schedules a retry, or else compensates or halts."""
    step = saga.steps[state.position]
    if state.setbacks < (step.retries if state.action == "do" else step.compensation_retries):
        longest = min(step.backoff * 2.0 ** min(state.setbacks, 40), max(step.backoff, _LONGEST_BACKOFF))
        due_at = now + timedelta(seconds=longest * (1 + chance) / 2)
        return Transition(replace(state, setbacks=state.setbacks + 1, awaiting=False, due_at=due_at), [])
    # A pivot that may have happened, and cannot be undone, rules out both directions.
    if not may_decline(saga, state) or (step.pivot and not step.compensation):
        return halt(saga, state, why)
    return Transition(_undo_from(saga, state.position, f"{step.name}: {why}", now), [])


def _after_success(saga: Saga, state: State, now: datetime) -> State:
    if state.action == "do":
        return State(position=state.position + 1, due_at=now)
    return _undo_from(saga, state.position - 1, state.cause, now)


def _after_decline(saga: Saga, state: State, why: str | None, now: datetime) -> State:
    return _undo_from(
        saga, state.position - 1, f"{saga.steps[state.position].name}: {why or 'declined'}", now
    )


def _undo_from(saga: Saga, last: int, cause: str | None, now: datetime) -> State:
    position = next((p for p in range(last, -1, -1) if saga.steps[p].compensation), -1)
    return State("compensating", "undo", position, due_at=now, cause=cause)


def _moving(action: Action) -> Status:
    return "running" if action == "do" else "compensating"


def _note(what: str, saga: Saga, state: State, detail: str | None = None) -> Note:
    step = current_step(saga, state)
    return Note(what, step.name, state.action, state.attempt, detail) if step else Note(what, detail=detail)
