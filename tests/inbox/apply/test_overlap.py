from relay.inbox.apply.overlap import Prepacker
from relay.inbox.consumer.records import Received


def test_what_was_prepacked_serves_only_the_same_events():
    packed = []
    prepacker = Prepacker(lambda events: packed.append(ids := "".join(event.id for event in events)) or ids)
    a, b, c, d = map(Received, "abcd")
    prepacker.prepack([a, b])
    prepacker.prepack([a, b])
    prepacker.prepack([c, d])
    assert (prepacker.take([a, b]), prepacker.take([c, d])) == ("ab", "cd")
    assert packed == ["ab", "cd"]

    buffer = [a, b]
    prepacker.prepack(buffer)
    buffer.append(c)
    others = [buffer, [a], [b, a], [a, Received("x")], []]
    assert [prepacker.take(events) for events in others] == ["abc", "a", "ba", "ax", ""]
