"""Errors about the settings carry their setting, cause and fix as fields."""

import pytest

from relay import config
from relay.errors import ConfigError, InvalidSettings
from relay.kafka.clients import user_properties


def test_each_invalid_setting_is_an_error_of_its_own():
    with pytest.raises(InvalidSettings) as raised:
        config.load(None, {("outbox", "tabel"): "t", ("retry", "attempts"): 0}, environment={})
    unknown, too_low = raised.value.errors
    assert (unknown.setting, unknown.cause) == ("outbox.tabel", "unknown setting.")
    assert (unknown.fix, too_low.setting) == ("Did you mean outbox.table?", "retry.attempts")
    assert str(raised.value).splitlines() == [str(unknown), str(too_low)]


def test_a_cause_that_begins_with_its_setting_names_it_once():
    with pytest.raises(ConfigError) as raised:
        user_properties(config.Settings())
    assert raised.value.setting == "kafka.brokers"
    assert str(raised.value) == f"kafka.brokers is not set. {raised.value.fix}"


def test_the_explanation_has_neither_the_sql_nor_the_pointer_to_doctor():
    error = ConfigError("is wrong.", setting="a.b", fix="Run this.", sql="SELECT;", see_doctor="Ask doctor.")
    assert str(error) == "a.b: is wrong. Run this. Ask doctor.\n\nSELECT;\n"
    assert error.explanation == "a.b: is wrong. Run this."
