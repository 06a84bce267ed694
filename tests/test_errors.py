import psycopg
import pytest

from relay.errors.text import describe, without_row_data


@pytest.mark.parametrize(
    "value",
    ["card-1", 'card-"1"', "card-1" * 1000, 'a"b' + "card-1" * 1000],
    ids=["plain", "quoted", "long", "both"],
)
@pytest.mark.parametrize("kind", ["integer", "uuid", "integer[]", "date"])
def test_a_value_that_a_type_refuses_stays_out_of_the_log(database, kind, value):
    with database.connect() as conn, pytest.raises(psycopg.DataError) as raised:
        conn.execute(f"SELECT %s::text::{kind}", [value])
    logged = without_row_data(describe(raised.value))
    assert "card" in describe(raised.value)
    assert "card" not in logged
    assert f"SQLSTATE {raised.value.sqlstate}" in logged
