"""The pure transitions, against a network that loses, repeats, delays and reorders every message."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import ClassVar

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from relay.saga import Saga, Step, machine
from relay.saga.contract import Reply

START = datetime(2030, 1, 1, tzinfo=UTC)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=250, stateful_step_count=40)
OUTCOMES = st.sampled_from(["succeeded", "succeeded", "succeeded", "declined", "failed"])
PLACES = st.integers(1, 8)


@st.composite
def definitions(draw):
    count = draw(st.integers(1, 4))
    pivot = draw(st.integers(0, count))  # `count` is none
    steps = [
        Step(
            str(position),
            topic="t",
            command="Do",
            compensation="Undo" if position <= pivot and draw(st.integers(0, 3)) < 3 else None,
            pivot=position == pivot,
            retries=draw(st.integers(0, 2)),
            compensation_retries=draw(st.integers(0, 2)),
        )
        for position in range(count)
    ]
    return Saga("s", steps)


class World(RuleBasedStateMachine):
    """Messages stay in their lists once sent, so each may arrive at any later time, often or never."""

    seen: ClassVar = Counter()

    @initialize(saga=definitions())
    def start(self, saga):
        self.saga, self.now, self.state = saga, START, machine.State(due_at=START)
        self.commands, self.replies, self.sent, self.endings = [], [], Counter(), []
        self.stored, self.effects = {}, []
        self.pivot = next((p for p, step in enumerate(saga.steps) if step.pivot), len(saga.steps))
        self.take(machine.on_timer(saga, self.state, self.now, 0))

    def take(self, transition):
        self.state = transition.state
        for note in transition.notes:
            self.seen[note.what] += 1
            if note.what == "sent":
                self.commands.append((note, machine.may_decline(self.saga, self.state)))
                self.sent[note.step, note.action] += 1
            elif note.what in machine.FINISHED:
                self.endings.append(note.what)

    def answer(self, command, may_decline, wish):
        """The participant's rules, as docs/sagas.md states them."""
        key = command.step, command.action
        if key not in self.stored:
            if wish == "failed" or (wish == "declined" and not may_decline):
                return "failed"
            if command.action == "undo" and (command.step, "do") not in self.stored:
                self.seen["compensation first"] += 1
                self.stored[command.step, "do"] = "declined"
            if wish == "succeeded" and self.stored.get((command.step, "do")) != "declined":
                self.effects.append((int(command.step), command.action))
            self.stored[key] = wish
        return self.stored[key]

    @rule(place=PLACES, wish=OUTCOMES)
    def a_command_arrives(self, place, wish):
        command, may_decline = self.commands[-min(place, len(self.commands))]
        outcome = self.answer(command, may_decline, wish)
        address = {"step": command.step, "action": command.action, "attempt": command.attempt}
        self.replies.append(Reply(saga="s", saga_id="1", outcome=outcome, **address))

    @precondition(lambda self: self.replies)
    @rule(place=PLACES)
    def a_reply_arrives(self, place):
        reply = self.replies[-min(place, len(self.replies))]
        self.take(machine.on_reply(self.saga, self.state, reply, self.now, 0.5))
        self.take(machine.on_timer(self.saga, self.state, self.now, 0.5))

    @rule(wish=OUTCOMES)
    def the_newest_command_is_answered(self, wish):
        self.a_command_arrives(1, wish)
        self.a_reply_arrives(1)

    @precondition(lambda self: self.state.due_at)
    @rule()
    def the_timer_fires(self):
        self.now = self.state.due_at
        self.take(machine.on_timer(self.saga, self.state, self.now, 0.5))

    @precondition(lambda self: self.state.status == "stuck")
    @rule()
    def an_operator_retries(self):
        self.sent.clear()
        self.take(machine.retry(self.saga, self.state, self.now))
        self.the_timer_fires()

    @invariant()
    def an_ending_is_true_and_final(self):
        assert self.endings == [self.state.status] * (self.state.status in machine.FINISHED)
        done = [position for position, action in self.effects if action == "do"]
        undone = [position for position, action in self.effects if action == "undo"]
        assert undone == sorted(undone, reverse=True)
        if self.state.status == "completed":
            assert (done, undone) == (list(range(len(self.saga.steps))), [])
        if self.state.status == "compensated":
            matters = [p for p in done if self.saga.steps[p].compensation or p >= self.pivot]
            assert undone == matters[::-1]

    @invariant()
    def nothing_is_undone_past_the_pivot(self):
        if any(int(command.step) > self.pivot for command, _ in self.commands):
            assert all(command.action == "do" for command, _ in self.commands)

    @invariant()
    def retries_are_bounded(self):
        for (name, action), times in self.sent.items():
            step = self.saga.steps[int(name)]
            assert times <= 1 + (step.retries if action == "do" else step.compensation_retries)

    @invariant()
    def a_moving_saga_has_a_timer(self):
        assert (self.state.due_at is not None) == (self.state.status in ("running", "compensating"))

    def teardown(self):
        """Once the network heals the saga ends, and every straggler then changes nothing."""
        if not hasattr(self, "saga"):
            return
        for _ in range(2 * len(self.saga.steps)):
            self.the_newest_command_is_answered("succeeded")
        assert self.state.status in machine.FINISHED
        for place in range(1, len(self.commands) + 1):
            self.a_command_arrives(place, "succeeded")
            self.a_reply_arrives(1)
        self.an_ending_is_true_and_final()


def test_repeated_late_and_reordered_messages_and_timeouts_all_end_in_the_right_state():
    World.seen.clear()
    run_state_machine_as_test(World, settings=SEEDED)
    paths = [
        "completed",
        "compensated",
        "timed out",
        "failed",
        "ignored",
        "stuck",
        "retried",
        "compensation first",
    ]
    assert min(World.seen[path] for path in paths) >= 5, World.seen


def _timeout_means_failure(real):
    def mutant(saga, state, why, now, chance):
        after = real(saga, state, why, now, chance)
        turned_back = state.action == "do" and after.state.action == "undo"
        return after._replace(state=machine._after_decline(saga, state, why, now)) if turned_back else after

    return mutant


def _any_reply_counts(real):
    return lambda saga, state, reply, *rest: real(
        saga, state, reply.model_copy(update={"action": state.action}), *rest
    )


def _giving_up_finishes(_real):
    return lambda saga, state, why: machine.Transition(replace(state, position=-1, due_at=START), [])


@pytest.mark.parametrize(
    ("name", "mutate"),
    [("_set_back", _timeout_means_failure), ("on_reply", _any_reply_counts), ("halt", _giving_up_finishes)],
)
def test_the_state_machine_catches_a_faulty_orchestrator(monkeypatch, name, mutate):
    monkeypatch.setattr(machine, name, mutate(getattr(machine, name)))
    with pytest.raises(AssertionError) as raised:
        run_state_machine_as_test(
            World, settings=settings(SEEDED, phases=[Phase.generate], report_multiple_bugs=False)
        )
    invariants = {"an_ending_is_true_and_final", "nothing_is_undone_past_the_pivot"}
    assert invariants & {entry.name for entry in raised.traceback}


@pytest.mark.parametrize(("chance", "share"), [(0, 0.5), (1, 1)])
def test_backoff_doubles_with_jitter_up_to_five_minutes(chance, share):
    saga = Saga("s", [Step("a", topic="t", command="Do", retries=5, backoff=40)])
    state, waits = machine.State(due_at=START), []
    while state.due_at:
        now = state.due_at
        state, notes = machine.on_timer(saga, state, now, chance)
        if notes[-1].what == "timed out":
            waits.append(state.due_at - now)
    assert waits == [timedelta(seconds=seconds * share) for seconds in (40, 80, 160, 300, 300)]


def step(name="a", **changes):
    return Step(name, **{"topic": "t", "command": "Do", **changes})


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: step("a:b"), "a step's name has"),
        (lambda: step(topic="no spaces"), "a topic name has"),
        (lambda: step(command=""), "not an event type"),
        (lambda: step(compensation="Do"), "different event types"),
        (lambda: step(timeout="30s"), "timeout is a number of seconds"),
        (lambda: step(backoff=float("nan")), "backoff is a number of seconds"),
        (lambda: step(retries=-1), "retries is a whole number"),
        (lambda: Saga("s", []), "1 to 100 Step objects"),
        (lambda: Saga("s", [step(), step()]), "two steps have one name"),
        (lambda: Saga("s", [step(pivot=True), step("b", pivot=True)]), "only one step"),
        (lambda: Saga("s", [step(pivot=True), step("b", compensation="Undo")]), "would never run"),
    ],
)
def test_a_faulty_definition_is_refused_with_the_reason(define, message):
    with pytest.raises(ValueError, match=message):
        define()
