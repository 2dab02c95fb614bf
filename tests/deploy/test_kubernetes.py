"""The manifests. There is no cluster: they are validated, and their containers are run by podman as they describe."""

import json
import os
import shutil
from ipaddress import ip_address, ip_network
from pathlib import Path
from unittest import TestCase
from urllib.request import ProxyHandler, build_opener

import yaml
from provider import Json

from support import DEPLOY, SCRATCH, Api, await_health, logs, remove, run

HOME = SCRATCH / "kubernetes"
RENDERED = HOME / "rendered.yaml"
CERTS = HOME / "certs"


class Kubernetes(TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        # With a second tenant, added as the manual says.
        shutil.copytree(DEPLOY / "kubernetes", HOME)
        acme = shutil.copytree(HOME / "runners/local", HOME / "runners/acme") / "kustomization.yaml"
        acme.write_text(acme.read_text().replace("local", "acme"))
        run("env", f"--chdir={HOME}", "kustomize", "edit", "add", "resource", "runners/acme")
        RENDERED.write_text(run("kustomize", "build", HOME))
        run(SCRATCH / "sidework", "certs", CERTS, "--tenant=local", "--tenant=acme")
        cls.objects = list(yaml.safe_load_all(RENDERED.read_text()))
        cls.pods = {name: each["spec"]["template"] for name, each in cls.named("Deployment", "StatefulSet").items()}

    @classmethod
    def named(cls, *kinds: str) -> dict[str, Json]:
        return {each["metadata"]["name"]: each for each in cls.objects if each["kind"] in kinds}

    def selected(self, selector: Json) -> set[str]:
        wanted = selector.get("matchLabels", {}).items()
        return {name for name, pod in self.pods.items() if wanted <= pod["metadata"]["labels"].items()}

    def test_they_validate(self) -> None:
        report = run("kubernetes-validate", "--strict", RENDERED)
        self.assertEqual(report.count("passed for resource"), len(self.objects), report)

    def test_every_pod_is_confined_and_has_a_budget_of_its_own(self) -> None:
        self.assertEqual(set(self.pods), {"coordinator", "subagent", "runner-local", "runner-acme"})
        for name, pod in self.pods.items():
            with self.subTest(name):
                self.assertIs(pod["spec"]["automountServiceAccountToken"], False)
                self.assertIs(pod["spec"]["enableServiceLinks"], False)
                self.assertEqual(self.selected(self.named("PodDisruptionBudget")[name]["spec"]["selector"]), {name})
                self.assertEqual(
                    self.selected({"matchLabels": self.named("Service")[name]["spec"]["selector"]}), {name}
                )

    def test_the_policies_let_a_runner_reach_only_coordinators_and_the_internet(self) -> None:
        policies = [each["spec"] for each in self.named("NetworkPolicy").values()]
        mine = [each for each in policies if "runner-acme" in self.selected(each["podSelector"])]
        rules = [rule for each in mine if "Egress" in each["policyTypes"] for rule in each["egress"]]
        allowed = [(peer, port["port"]) for rule in rules for peer in rule["to"] for port in rule["ports"]]
        pods = {
            (name, port)
            for peer, port in allowed
            if "podSelector" in peer
            for name in self.selected(peer["podSelector"])
        }
        self.assertEqual(pods, {("coordinator", 7434)})
        self.assertEqual({port for peer, port in allowed if "namespaceSelector" in peer}, {53})

        def ports(address: str) -> set[int]:
            def within(*networks: str) -> bool:
                return any(ip_address(address) in ip_network(network) for network in networks)

            blocks = [(peer["ipBlock"], port) for peer, port in allowed if "ipBlock" in peer]
            return {port for block, port in blocks if within(block["cidr"]) and not within(*block["except"])}

        self.assertEqual(ports("203.0.113.1"), {22, 80, 443})
        for private in "169.254.0.1", "10.0.0.1", "100.64.0.1", "172.16.0.1", "192.168.0.1":
            self.assertEqual(ports(private), set(), private)

    def reset(self, name: str) -> None:
        """Gives later launches an empty database and empty volumes."""
        server = os.environ["SIDEWORK_TEST_POSTGRES"]
        run("psql", server, "--command", f"CREATE DATABASE {name}")
        self.database, self.volumes = f"{server.rpartition('/')[0]}/{name}", HOME / name

    def volume(self, pod: str, name: str) -> Path:
        """Fills a folder as the kubelet would. A name that is not among the pod's volumes is a claim."""
        spec, folder = self.pods[pod]["spec"], self.volumes / pod / name
        source = next((each for each in spec["volumes"] if each["name"] == name), {})
        if not folder.exists():
            folder.mkdir(parents=True)
            folder.chmod(0o777 if "emptyDir" in source else 0o755)
            if config := source.get("configMap"):
                for file, text in self.named("ConfigMap")[config["name"]]["data"].items():
                    (folder / file).write_text(text)
            if secret := source.get("secret"):
                for file in (CERTS / secret["secretName"]).iterdir():
                    copy = shutil.copy(file, folder)
                    os.chmod(copy, secret["defaultMode"])
                    os.chown(copy, 0, spec["securityContext"].get("fsGroup", 0))
        return folder

    def options(self, pod: str, container: Json) -> list[str]:
        user, confined = self.pods[pod]["spec"]["securityContext"], container["securityContext"]
        references = [
            ({"secretKeyRef": {"name": "database", "key": "url"}}, self.database),
            (
                {"fieldRef": {"fieldPath": "metadata.labels['sidework/tenant']"}},
                self.pods[pod]["metadata"]["labels"].get("sidework/tenant"),
            ),
        ]

        def value(variable: Json) -> str:
            return variable.get("value") or next(text for source, text in references if source == variable["valueFrom"])

        return [
            "--network=host",
            *(f"--add-host={service}:127.0.0.1" for service in self.named("Service")),
            f"--user={user['runAsUser']}:{user['runAsGroup']}",
            f"--read-only={confined['readOnlyRootFilesystem']}",
            "--read-only-tmpfs=false",
            f"--security-opt=no-new-privileges={not confined['allowPrivilegeEscalation']}".lower(),
            *(f"--cap-{how}={name}" for how, names in confined["capabilities"].items() for name in names),
            f"--memory={container['resources']['limits']['memory'].removesuffix('i')}",
            *(f"--env={variable['name']}={value(variable)}" for variable in container.get("env", [])),
            *(f"--volume={self.volume(pod, each['name'])}:{each['mountPath']}" for each in container["volumeMounts"]),
        ]

    def launch(self, pod: str, *extra: str) -> str:
        for init in self.pods[pod]["spec"].get("initContainers", []):
            run("podman", "run", "--rm", *self.options(pod, init), "--entrypoint=", "sidework", *init["command"])
        [main] = self.pods[pod]["spec"]["containers"]
        container = run("podman", "run", "--detach", *self.options(pod, main), *extra, "sidework", *main["args"])
        self.addCleanup(remove, container)
        await_health(container)
        run("podman", "exec", container, *main["readinessProbe"]["exec"]["command"])
        return container

    def test_their_containers_serve_two_tenants_on_postgresql(self) -> None:
        self.reset("tenants")
        containers = [self.launch(pod) for pod in ("coordinator", "subagent", "runner-local")]
        # These pods share one address.
        containers.append(self.launch("runner-acme", "--env=SIDEWORK_RUNNER_LISTEN=0.0.0.0:7437"))

        for tenant in "local", "acme":
            issue = ["sidework", "token", "issue", "--role=host", f"--tenant={tenant}"]
            api = Api(CERTS / "ca.crt", run("podman", "exec", containers[0], *issue))
            self.assertEqual(api.shell(f"touch {tenant} && ls && id -u"), f"{tenant}\n10001")
            self.assertTrue((self.volume(f"runner-{tenant}", "workspace") / tenant).exists())
            self.assertEqual(api.shell("cat /etc/sidework/tls/tls.key /var/lib/runner/runner-id").count("denied"), 2)
            self.assertIn("general-purpose", json.dumps(api("AgentService/ListDefinitions")))

        with build_opener(ProxyHandler({})).open("http://127.0.0.1:9464/metrics") as page:
            self.assertRegex(page.read().decode(), r'sidework_tasks_started_total\{.*tenant="acme"')
        for container in containers:
            self.assertTrue([json.loads(line) for line in logs(container).splitlines()])

    def test_a_dump_and_a_runners_backup_restore_a_deployment(self) -> None:
        self.reset("original")
        coordinator, runner = self.launch("coordinator"), self.launch("runner-local")
        api = Api(CERTS / "ca.crt", run("podman", "exec", coordinator, "sidework", "token", "issue", "--role=host"))
        ended, running = api.start("echo kept"), api.start("sleep 600")
        api.ending(ended)
        run("pg_dump", "--format=custom", "--file", HOME / "dump", self.database)
        run("podman", "exec", runner, "sidework", "backup", "/tmp/backup")
        backup = self.volume("runner-local", "tmp") / "backup"
        self.doCleanups()

        self.reset("restored")
        run("pg_restore", "--dbname", self.database, HOME / "dump")
        run(SCRATCH / "sidework", "--state-dir", self.volume("runner-local", "state"), "restore", backup)
        self.launch("coordinator")
        self.launch("runner-local")
        self.assertEqual(api.ending(ended), ("COMPLETED", "started\nkept"))
        self.assertEqual(api.ending(running), ("LOST", "started"))
        self.assertEqual(api.shell("echo again"), "again")
