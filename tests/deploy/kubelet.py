"""Plays the scheduler and the kubelet for one namespace.

It starts each pod's containers from their images, with their arguments, variables and volumes, calls their probes, and
reports to the API server. So hooks, rollouts and evictions wait for the real daemons. It enforces no resource limit
and no seccomp profile.
"""

import base64
import contextlib
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.deploy.cluster import Refused
from tests.deploy.image import Container

_TICK = 0.5
_RESTART_DELAY = 10


class Kubelet:
    """`images` gives the image for each name. `pods` has every pod so far, those that have gone included."""

    def __init__(self, namespace, workspace, images):
        self.namespace, self.workspace, self.images = namespace, workspace, images
        self.pods, self.listed = [], {}
        self.closing = threading.Event()
        self._threads = ThreadPoolExecutor(64)
        self._work = [self._threads.submit(self._watch)]

    def _watch(self):
        while not self.closing.wait(_TICK):
            known = {pod.uid for pod in self.pods}
            self.listed = {each["metadata"]["uid"]: each for each in self.namespace.list("pods")}
            for uid in self.listed.keys() - known:
                self.pods.append(Pod(self, self.listed[uid]))
                self._work.append(self._threads.submit(self.pods[-1].run))

    def running(self, part=""):
        return [pod for pod in self.pods if part in pod.name and pod.phase == "Running"]

    def describe(self):
        return "\n".join(
            f"{pod.name} ({pod.phase}), status {started.returncode}:\n{started.log[-1500:]}"
            for pod in self.pods
            for slot in pod.slots.values()
            for started in slot.started
        )

    def close(self):
        self.closing.set()
        self._threads.shutdown()
        print(self.describe())  # Shown if the test has failed.
        for work in self._work:
            work.result()


class Pod:
    def __init__(self, kubelet, manifest):
        self._kubelet, self._api = kubelet, kubelet.namespace
        self.name, self.uid = manifest["metadata"]["name"], manifest["metadata"]["uid"]
        self.spec, self.phase, self._reported = manifest["spec"], "Pending", None
        self._folder = kubelet.workspace.path / self.uid
        sidecars = self.spec.get("initContainers", [])
        assert all(each["restartPolicy"] == "Always" for each in sidecars)
        self.slots = {each["name"]: Slot(each) for each in sidecars + self.spec["containers"]}

    @property
    def relay(self):
        return self.slots["relay"]

    @property
    def ready(self):
        return all(slot.ready for slot in self.slots.values())

    def run(self):
        with _unless_gone():
            binding = {"metadata": {"name": self.name}, "target": {"name": "node"}}
            self._api.call("POST", f"pods/{self.name}/binding", binding)
        while not self._kubelet.closing.wait(_TICK):
            manifest = self._kubelet.listed.get(self.uid)
            if not manifest or "deletionTimestamp" in manifest["metadata"]:
                return self._terminate()
            with _unless_gone():  # A pod waits for a ConfigMap or Secret that is missing.
                self._write_volumes()
            if self.phase in ("Pending", "Running") and (self._folder / "complete").exists():
                self._tend()
        return None

    def _tend(self):
        once = self.spec["restartPolicy"] == "Never"
        for slot in self.slots.values():
            if not slot.started or (not once and slot.is_due_again()):
                slot.start(self._container(slot.spec))
            slot.probe()
        self.phase = "Running"
        if once and all(slot.container.returncode is not None for slot in self.slots.values()):
            self._finish()
        self._report()

    def _terminate(self):
        """Sidecars are stopped last, and all containers share the grace period."""
        deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
        for slot in reversed(self.slots.values()):
            if slot.started:
                try:
                    slot.container.stop(max(0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    slot.container.process.kill()
            slot.ready = False
        self._finish()
        self._report()
        with _unless_gone():
            now = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}}
            self._api.call("DELETE", f"pods/{self.name}", now)

    def _finish(self):
        succeeded = all(slot.exit_codes[-1:] == [0] for slot in self.slots.values())
        self.phase = "Succeeded" if succeeded else "Failed"

    def _write_volumes(self):
        for volume in self.spec["volumes"]:
            if source := volume.get("configMap"):
                files = self._api.call("GET", f"configmaps/{source['name']}")["data"]
            elif source := volume.get("secret"):
                files = self._secret(source["secretName"])
            else:
                continue
            files = {item["path"]: files[item["key"]] for item in source.get("items", [])} or files
            folder = self._folder / volume["name"]
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (self._folder / "next").write_text(text)
                (self._folder / "next").replace(folder / name)
        (self._folder / "complete").touch()

    def _secret(self, name):
        data = self._api.call("GET", f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _value(self, variable):
        match variable:
            case {"value": value}:
                return value
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                return self.name
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secret(name)[key]
        raise AssertionError(f"Teach {__name__} this variable: {variable}")

    def _container(self, spec):
        empty = {volume["name"] for volume in self.spec["volumes"] if "emptyDir" in volume}
        mounts = {
            mount["mountPath"]: None if mount["name"] in empty else self._folder / mount["name"]
            for mount in spec.get("volumeMounts", [])
            if not mount["name"].startswith("kube-api-access")
        }
        context = spec["securityContext"]
        return Container(
            self._kubelet.workspace,
            self._kubelet.images[spec["image"]],
            spec.get("args"),
            entrypoint=spec.get("command"),
            env={variable["name"]: self._value(variable) for variable in spec.get("env", [])},
            mounts=mounts,
            user="{runAsUser}:{runAsGroup}".format_map(context) if "runAsUser" in context else None,
        )

    def _report(self):
        status = {"phase": self.phase, "conditions": [{"type": "Ready", "status": str(self.ready)}]}
        for key, kind in (("initContainerStatuses", "initContainers"), ("containerStatuses", "containers")):
            status[key] = [self.slots[each["name"]].status() for each in self.spec.get(kind, [])]
        if status != self._reported:
            # minReadySeconds counts from this time.
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            timed = status | {"conditions": [status["conditions"][0] | {"lastTransitionTime": now}]}
            with _unless_gone():
                patch = {"metadata": {"uid": self.uid}, "status": timed}
                self._api.call("PATCH", f"pods/{self.name}/status", patch)
            self._reported = status


class Slot:
    """One container of a pod's spec, with each process that was started for it."""

    def __init__(self, spec):
        self.spec, self.started, self.ready = spec, [], False
        self.liveness = []  # Whether each call of the liveness probe passed.
        self._probed_at, self._ended_at = {}, None

    @property
    def container(self):
        return self.started[-1]

    @property
    def exit_codes(self):
        return [each.returncode for each in self.started]

    def start(self, container):
        self.started.append(container)
        self._probed_at, self._ended_at, self.liveness = {}, None, []

    def is_due_again(self):
        if self.container.returncode is None:
            return False
        self._ended_at = self._ended_at or time.monotonic()
        return time.monotonic() > self._ended_at + _RESTART_DELAY

    def probe(self):
        if self.container.returncode is not None or "readinessProbe" not in self.spec:
            self.ready = self.container.returncode is None
        elif (passed := self._call("readinessProbe")) is not None:
            self.ready = passed
        if (passed := self._call("livenessProbe")) is not None:
            self.liveness.append(passed)
            limit = self.spec["livenessProbe"]["failureThreshold"]
            if self.liveness[-limit:] == [False] * limit:
                self.container.process.kill()

    def _call(self, name):
        """Whether the probe passed, or None if it is not due."""
        probe, now = self.spec.get(name), time.monotonic()
        if not probe or now < self._probed_at.get(name, float("-inf")) + probe["periodSeconds"]:
            return None
        self._probed_at[name] = now
        request = probe["httpGet"]
        return self.container.get(request["port"], request["path"], probe["timeoutSeconds"]) == 200

    def status(self):
        code = self.container.returncode if self.started else None
        state = {"running": {}} if code is None else {"terminated": {"exitCode": code}}
        return {
            "name": self.spec["name"],
            "image": self.spec["image"],
            "ready": self.ready,
            "restartCount": len(self.started[1:]),
            "state": state if self.started else {"waiting": {}},
        }


@contextlib.contextmanager
def _unless_gone():
    try:
        yield
    except Refused as refusal:
        if refusal.status not in (404, 409):
            raise
