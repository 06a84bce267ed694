from relay.maintenance.scheduled import Mover

OUTBOXES = ["public.outbox"]
LOCK_WAITS = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)
REFUSE_BAD = "ALTER TABLE outbox ADD CONSTRAINT no_bad CHECK (event_type <> 'bad')"


def mover_of(conn, timeout=20):
    return Mover(conn, "relay", timeout=timeout)


def schedule(conn, name, seconds=-1, aggregate="a", **more):
    """An event whose type and key are `name`. Returns its id."""
    named = {"schedule_key": name, **more}
    call = "SELECT relay.emit_at(now() + %s * interval '1 s', 'order', %s, %s, '{}', "
    call += ", ".join(f"{argument} => %s" for argument in named) + ")"
    return conn.execute(call, [seconds, aggregate, name, *named.values()]).fetchone()[0]


def cancel(conn, key):
    return conn.execute("SELECT relay.cancel_scheduled(%s)", [key]).fetchone()[0]


def written(database):
    return database.column("SELECT event_type FROM outbox ORDER BY id")


def waiting(database):
    return database.column("SELECT event_type FROM relay.scheduled_events ORDER BY due, id")


def add_trigger(database, body):
    database.execute(f"""
        CREATE FUNCTION on_insert() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$;
        CREATE TRIGGER on_insert BEFORE INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION on_insert()""")


def make_retries_due(database):
    database.execute("UPDATE relay.scheduled_events SET retry_at = now() WHERE retry_at IS NOT NULL")
