"""TLS, SASL and ACLs, on one broker with a listener for each."""

import time
from types import SimpleNamespace

import pytest
from confluent_kafka import admin

from relay.sandbox import Kafka
from tests.support import tokens
from tests.support.certificates import issue
from tests.support.flow import Flow
from tests.support.runner import QUICK_SESSIONS
from tests.support.topics import Topics, unique_name
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.xdist_group("secured-kafka"), pytest.mark.timeout(480)]

LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SCRAM": "SASL_SSL", "BRIEF": "SASL_SSL", "OAUTH": "SASL_SSL"}
SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
OAUTH = (
    "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
    'unsecuredLoginStringClaim_sub="broker";'
)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    authority = issue(folder, "authority")
    keystore = folder / "keystore.pem"
    keystore.write_text("".join(file.read_text() for file in reversed(issue(folder, "broker", authority))))
    properties = {
        "auto.create.topics.enable": False,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:CN=client;User:token-user;User:rotating",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keystore,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.certificate,
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.scram.scram-sha-512.sasl.jaas.config": SCRAM,
        "listener.name.brief.scram-sha-512.sasl.jaas.config": SCRAM,
        "listener.name.brief.scram-sha-512.connections.max.reauth.ms": 4000,
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.oauth.oauthbearer.sasl.jaas.config": OAUTH,
        "listener.name.oauth.oauthbearer.connections.max.reauth.ms": 60_000,  # and at the token's expiry
    }
    with Kafka(properties=properties, listeners=LISTENERS) as kafka:

        def settings(listener, properties=(), **others):
            own = {"security.protocol": LISTENERS[listener], "ssl.ca.location": authority.certificate}
            return {"brokers": kafka.listener(listener), "properties": own | dict(properties), **others}

        yield SimpleNamespace(topics=Topics(kafka.bootstrap), authority=authority, settings=settings)


@pytest.fixture
def flow(secured, relay, database):
    relay.env |= QUICK_SESSIONS  # a member that the broker refuses cannot leave its group
    return Flow(relay, database, secured.topics.create())


def set_password(secured, user, password):
    info = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
    change = admin.UserScramCredentialUpsertion(user, info, password.encode())
    secured.topics.admin.alter_user_scram_credentials([change])[user].result(60)
    return {"sasl.mechanism": "SCRAM-SHA-512", "sasl.username": user}


def test_tls_refuses_an_unknown_broker_until_its_authority_is_trusted(secured, flow, relay):
    trusted = issue(relay.folder, "other-authority").certificate
    flow.write()
    flow.start(flow.database, kafka=secured.settings("TLS", {"ssl.ca.location": trusted}))
    flow.shows("certificate verify failed")
    assert secured.topics.count(flow.topic) == 0

    trusted.write_text(secured.authority.certificate.read_text())
    flow.carries()
    flow.ends_without_showing()


def test_mutual_tls_takes_up_a_certificate_that_follows_its_key(secured, flow, relay, tmp_path_factory):
    client = issue(relay.folder, "client")  # self-signed, so the broker refuses it
    files = {"ssl.certificate.location": client.certificate, "ssl.key.location": client.key}
    flow.write()
    daemon = flow.start(flow.database, kafka=secured.settings("MUTUAL", files))
    daemon.wait_for_log("kafka_error")
    for loop in ("probe-kafka", "publisher-1", "publisher-2"):
        daemon.wait_for_log("outage", kind="kafka", loop=loop)
    assert secured.topics.count(flow.topic) == 0

    renewed = issue(tmp_path_factory.mktemp("renewed"), "client", secured.authority)
    client.key.write_bytes(renewed.key.read_bytes())
    daemon.wait_for_log("outage", kind="configuration")
    client.certificate.write_bytes(renewed.certificate.read_bytes())
    flow.carries()
    flow.ends_without_showing(client.key.read_text().splitlines()[1])


def test_scram_waits_out_a_withdrawn_acl(secured, flow):
    user, password, client = unique_name(), unique_name("secret"), secured.topics.admin
    login = set_password(secured, user, password) | {"sasl.password": password}

    def acl(kind, name, operation):
        literal, allow = admin.ResourcePatternType.LITERAL, admin.AclPermissionType.ALLOW
        return kind, name, literal, f"User:{user}", "*", operation, allow

    write = acl("topic", flow.topic, "write")
    read, join = acl("topic", flow.topic, "read"), acl("group", flow.sink, "read")

    def change(request, kind, acls, expected):
        for future in request([kind(*each) for each in acls]).values():
            future.result(60)
        filters = [admin.AclBindingFilter(*each) for each in acls]
        wait_until(lambda: all(len(client.describe_acls(each).result(60)) == expected for each in filters))

    def grant(*acls):
        change(client.create_acls, admin.AclBinding, acls, 1)

    def withdraw(*acls):
        change(client.delete_acls, admin.AclBindingFilter, acls, 0)

    grant(write, read, join)
    daemon = flow.start(flow.database, kafka=secured.settings("SCRAM", login))
    flow.carries()

    withdraw(write, read, join)
    flow.write()
    assert "AUTHORIZATION_FAILED" in daemon.wait_for_log("waiting", topic=flow.topic)["error"]
    assert "AUTHORIZATION_FAILED" in daemon.wait_for_log("kafka_error")["error"]
    assert secured.topics.count(flow.topic) == 12

    grant(write)
    daemon.wait_for(lambda: secured.topics.count(flow.topic) >= 24)
    assert flow.arrived() == 12

    grant(read, join)
    flow.carries()
    flow.ends_without_showing(password)


@pytest.mark.long
def test_a_rotated_scram_password_is_read_from_its_file(secured, flow, relay):
    old, new = unique_name("old-secret"), unique_name("new-secret")
    file = relay.workspace.write("kafka-password", old + "\n")
    login = set_password(secured, "rotating", old)
    daemon = flow.start(
        flow.database, kafka=secured.settings("BRIEF", login, property_files={"sasl.password": file})
    )
    flow.carries()

    set_password(secured, "rotating", new)
    daemon.wait_for(lambda: any("uthentication" in line["error"] for line in daemon.logs("kafka_error")))
    daemon.wait_for_log("outage", kind="kafka")
    flow.write()
    file.write_text(new + "\n")
    flow.carries()
    flow.ends_without_showing(old, new)


def test_oauth_tokens_are_renewed_also_after_their_source_failed(secured, flow, relay):
    mechanism = {"sasl.mechanism": "OAUTHBEARER"}
    down = relay.workspace.write("tokens-down", "")
    kafka = secured.settings("OAUTH", mechanism, oauth_token="tests.support.tokens:unsigned")
    daemon = flow.start(flow.database, kafka=kafka)
    flow.shows("the identity provider is down")
    down.unlink()
    flow.carries()

    down.touch()
    all_expired = time.time() + tokens.LIFETIME
    daemon.wait_for_log("token_failed")
    wait_until(lambda: time.time() > all_expired)
    flow.write()
    down.unlink()
    flow.carries()
    flow.ends_without_showing(*(relay.folder / "tokens-issued").read_text().split())
