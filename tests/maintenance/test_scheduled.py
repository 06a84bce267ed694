from relay.maintenance.scheduled import Mover


def test_first(database, relay, new_role, topic, topics):
    role, url = new_role(database)
    database.execute(f"GRANT USAGE ON SCHEMA relay TO {role}; GRANT INSERT ON outbox TO {role}")
    import psycopg

    with psycopg.connect(url, autocommit=True) as c:
        for k in "aab":
            c.execute(
                "SELECT relay.emit_at(now(),'order','1','X','{}',schedule_key=>%s,topic=>%s)", [k, topic]
            )
        assert c.execute("SELECT relay.cancel_scheduled('b'), relay.cancel_scheduled('b')").fetchone() == (
            True,
            False,
        )
    d = relay.start("publish", database=database)
    d.wait_for(lambda: topics.count(topic) == 1)
    database.execute("SELECT relay.emit_at(now()+'1h','order','1','X','{}')")
    with database.connect() as c:
        import datetime

        assert len(Mover(c, "relay").move_all(["public.outbox"], datetime.datetime(2100, 1, 1))) == 1
    assert relay.run("migrate", database=database).stdout.count("defined") == 0
