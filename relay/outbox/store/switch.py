"""The steps of `relay migrate` that move an outbox between lanes and a cursor, and into or out of transactions."""

from collections.abc import Iterator

from psycopg import sql

from relay.config import Settings
from relay.errors import ConfigError
from relay.outbox.store.base import Fragments, shared_fragments
from relay.outbox.store.cursor import CursorStore
from relay.outbox.store.cursor_sql import cursor_fragments
from relay.outbox.store.intents import EXTRA_LANE, intent_fragments
from relay.outbox.store.mapping import LANES, Mapping, Sequence
from relay.postgres.migrations import MigrationStep
from relay.postgres.queries import compose, fragment


def switch_fragments(settings: Settings, mapping: Mapping, sequence: Sequence | None) -> Fragments:
    parts = cursor_fragments(shared_fragments(settings, mapping, sequence), mapping, sequence) | {
        "shift": fragment("outbox/switch", "current_shift", **intent_fragments(settings, mapping.name)),
        "extra_lane": sql.Literal(EXTRA_LANE),
        "is_marked_pending": mapping.pending,
        "hashed_lane": mapping.lane,
        "last_lane": sql.Literal(LANES - 1),
        "mark": mapping.marker.mark(),
        "unmark": mapping.marker.unmark(),
    }
    marked = compose("({pending}) IS NOT TRUE", pending=mapping.pending)
    parts["marked_ids"] = fragment("outbox/switch", "id_ranges", **parts, condition=marked)
    return parts | {
        name: fragment("outbox/switch", name, **parts) for name in ("take_lanes", "note_last_row")
    }


def step_to_cursor(
    settings: Settings, mapping: Mapping, sequence: Sequence | None, *registration: sql.Composable
) -> MigrationStep:
    """A new outbox is registered in the same transaction, so that it never has lanes to claim."""
    parts = switch_fragments(settings, mapping, sequence)
    statements = (parts["take_lanes"], *registration, fragment("outbox/switch", "to_cursor", **parts))
    return MigrationStep(f"gave {mapping.name} a cursor, which starts with its unpublished rows", statements)


def steps_to_lanes(cursor: CursorStore, building_index: Iterator[MigrationStep]) -> Iterator[MigrationStep]:
    """Most rows are settled before the lanes are taken, so that publishing stops only for the rest."""
    settings, mapping, sequence = cursor.settings, cursor.mapping, cursor.sequence
    if "after_publish" not in settings.outbox.model_fields_set:
        raise ConfigError(
            f'{mapping.table} is set up for "leave", and these settings do not say.',
            setting="outbox.after_publish",
            fix='Set it to "leave". Or name "mark" or "delete" to switch, or set outbox.enabled = false.',
        )
    cursor.refuse_if_stopped()
    parts = switch_fragments(settings, mapping, sequence)

    def statement(name: str) -> sql.Composable:
        return fragment("outbox/switch", name, **parts)

    marks = bool(mapping.marker.pending and mapping.marker.published)
    settle = statement("mark_published" if marks else "delete_published")
    yield MigrationStep(f"{'marked' if marks else 'deleted'} the published rows of {mapping.name}", (settle,))
    yield from building_index
    unmark = [statement("unmark_pending")] if mapping.marker.pending else []
    last = (parts["take_lanes"], settle, *unmark, statement("to_lanes"))
    yield MigrationStep(f"replaced the cursor of {mapping.name} with lanes", last)


def step_for_transactions(settings: Settings, mapping: Mapping) -> MigrationStep:
    """Turns them on or off, as the settings say."""
    parts, turns_on = intent_fragments(settings, mapping.name), settings.outbox.transactional
    if "transactional" not in settings.outbox.model_fields_set:
        raise ConfigError(
            f"{mapping.table} is set up for Kafka transactions, and these settings do not say.",
            setting="outbox.transactional",
            fix="Set it to true. Or set it to false to switch, or set outbox.enabled = false.",
        )
    turning = fragment("outbox/intents", "turn_on" if turns_on else "turn_off", **parts)
    return MigrationStep(
        f"set {mapping.name} up for publishers {'with' if turns_on else 'without'} Kafka transactions",
        (fragment("outbox/switch", "take_lanes", **parts), turning),
    )
