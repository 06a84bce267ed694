"""Kubernetes' real control plane on loopback: etcd, the API server and the controllers."""

import json
import os
import secrets
import ssl
import urllib.error
import urllib.request

import yaml

from relay.sandbox import free_port
from tests.deploy.support import run
from tests.support.certificates import issue
from tests.support.programs import program

# Those of nodes, volumes and clouds would have nothing to work on.
_CONTROLLERS = "deployment,replicaset,statefulset,job,disruption,horizontalpodautoscaling,garbagecollector"


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


class Cluster:
    def __init__(self, workspace, version, helm_version):
        self.workspace, self._helm = workspace, program("helm", helm_version)
        self._token, port = secrets.token_hex(16), free_port()
        self._url = f"https://127.0.0.1:{port}"
        authority = issue(workspace.path, "authority")
        server = issue(workspace.path, "server", authority)
        trust = ssl.create_default_context(cafile=authority.certificate)
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        self._opener = urllib.request.build_opener(*handlers)
        self._kubeconfig = self._write_kubeconfig(authority)

        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            program("etcd"),
            data_dir="etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        self._start(
            program("kube-apiserver", version),
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            tls_cert_file=server.certificate,
            tls_private_key_file=server.key,
            token_auth_file=workspace.write("tokens.csv", f"{self._token},tests,tests,system:masters\n"),
            authorization_mode="RBAC",
            service_account_issuer=self._url,
            service_account_key_file=server.certificate,
            service_account_signing_key_file=server.key,
            service_cluster_ip_range="10.0.0.0/24",
        ).wait_ready(self._is_ready)
        self._start(
            program("kube-controller-manager", version),
            kubeconfig=self._kubeconfig,
            controllers=f"{_CONTROLLERS},serviceaccount",
            leader_elect="false",
            secure_port=0,
        )

    def _start(self, path, **flags):
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        return self.workspace.start(os.path.basename(path), [path, *arguments], env={})

    def _write_kubeconfig(self, authority):
        server = {"server": self._url, "certificate-authority": str(authority.certificate)}
        config = {
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "tests", "user": {"token": self._token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        return self.workspace.write("kubeconfig", yaml.dump(config))

    def _is_ready(self):
        try:
            return bool(self.call("GET", "/api/v1/namespaces/kube-system"))
        except (Refused, OSError):
            return False

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + path, data, headers, method=method)
            with self._opener.open(request, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise Refused(error.code, error.read().decode()) from None

    def helm(self, *arguments, **options):
        """It gets no variable of the caller's, so it knows this cluster and no other."""
        __tracebackhide__ = True
        env = {"HOME": str(self.workspace.path), "KUBECONFIG": str(self._kubeconfig)}
        return run(self._helm, *arguments, env=env, timeout=700, **options)


class Namespace:
    """A new one, which enforces the `restricted` level of pod security."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"shop-{secrets.token_hex(3)}"
        metadata = {"name": self.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": metadata})

    def call(self, method, path, body=None, group="api/v1"):
        return self.cluster.call(method, f"/{group}/namespaces/{self.name}/{path}", body)

    def list(self, kind, group="api/v1"):
        return self.call("GET", kind, group=group)["items"]

    def put_secret(self, name, **data):
        secret = {"metadata": {"name": name}, "stringData": data}
        if name in (each["metadata"]["name"] for each in self.list("secrets")):
            self.call("PUT", f"secrets/{name}", secret)
        else:
            self.call("POST", "secrets", secret)

    def evict(self, pod):
        """Asks as a node's drain does, and returns whether the disruption budget allowed it."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        try:
            self.call("POST", f"pods/{pod}/eviction", eviction)
        except Refused as refusal:
            if refusal.status != 429:
                raise
            return False
        return True

    def helm(self, *arguments, **options):
        __tracebackhide__ = True
        return self.cluster.helm(*arguments, "--namespace", self.name, **options)
