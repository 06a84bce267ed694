from relay.inbox.apply.ahead import Ahead
from relay.inbox.consumer.records import Received


def test_what_was_packed_ahead_serves_only_the_same_events():
    packed = []
    ahead = Ahead(lambda events: packed.append(ids := "".join(event.id for event in events)) or ids)
    a, b, c, d = map(Received, "abcd")
    ahead.expect([a, b])
    ahead.expect([a, b])
    ahead.expect([c, d])
    assert (ahead.take([a, b]), ahead.take([c, d])) == ("ab", "cd")
    assert packed == ["ab", "cd"]

    buffer = [a, b]
    ahead.expect(buffer)
    buffer.append(c)
    others = [buffer, [a], [b, a], [a, Received("x")], []]
    assert [ahead.take(events) for events in others] == ["abc", "a", "ba", "ax", ""]
