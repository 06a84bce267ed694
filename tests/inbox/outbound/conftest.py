import contextlib
import threading

import pytest

from relay.inbox.outbound import judge
from relay.inbox.outbound.dispatcher import Dispatcher
from tests.support.endpoint import Endpoint
from tests.support.waiting import wait_until


@pytest.fixture
def endpoint():
    with contextlib.closing(Endpoint()) as endpoint:
        yield endpoint


@pytest.fixture
def calling_sink(new_sink, endpoint, monkeypatch):
    """A LocalSink with a dispatcher, which runs during `call_until`. Waiting aggregates are retried sooner."""
    monkeypatch.setattr(judge, "LONGEST_BACKOFF", 0.3)
    with contextlib.ExitStack() as cleanup:

        def create(webhook=None, **own):
            target = {} if "call" in own else {"webhook": {"url": endpoint.url, **(webhook or {})}}
            sink = new_sink(**target, **own)
            sink.dispatcher = Dispatcher(sink.settings, sink.name, threading.Event())
            cleanup.callback(sink.dispatcher.close)
            sink.call_until = lambda done: wait_until(lambda: sink.dispatcher.step() or done(), interval=0)
            return sink

        yield create
