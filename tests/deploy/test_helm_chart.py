"""What the Helm chart renders. No cluster is asked."""

import base64
import json
import re
import subprocess
import tomllib

import pytest
import yaml

from bot.config import Config, load_config
from tests.support.helm import CHART, ROOT
from tests.support.kubernetes import TOOLS, needs_kubernetes_tools

pytestmark = [pytest.mark.heavy, needs_kubernetes_tools]

TOKENS = {"slackBot": "xoxb-1-secret", "slackApp": "xapp-1-secret"}
SET_BY_THE_CHART = {
    "server": ("listen", "state_dir", "token"),
    "collector": ("state_dir", "node", "enabled", "poll_scheduler"),
}


def helm(*arguments, values=None):
    return subprocess.run(
        [TOOLS / "bin/helm", *arguments, CHART, "--namespace=ops", "--values=-"],
        input=json.dumps(values or {}),
        env={"KUBECONFIG": "/dev/null"},
        capture_output=True,
        text=True,
    )


def render(values=None, release="gpuward"):
    """The chart's objects, by `Kind/name`."""
    done = helm("template", release, values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


def pod(objects, component):
    name = {"bot": "Deployment/gpuward", "collector": "DaemonSet/gpuward-collector"}[component]
    return objects[name]["spec"]["template"]


def container(objects, component):
    (only,) = pod(objects, component)["spec"]["containers"]
    return only


def variables(objects, component):
    return {each["name"]: each for each in container(objects, component)["env"]}


def settings_text(objects, component):
    return base64.b64decode(objects[f"Secret/gpuward-{component}"]["data"]["config.toml"]).decode()


def test_helm_lint_accepts_the_chart():
    done = helm("lint", "--strict", values={"tokens": TOKENS})
    assert done.returncode == 0, done.stdout


def test_every_setting_reaches_the_bot_unchanged(tmp_path):
    settings = tomllib.loads((ROOT / "config.example.toml").read_text())
    for section, names in SET_BY_THE_CHART.items():
        for name in names:
            settings[section].pop(name, None)
    settings["collector"] |= {"scheduler": "kubernetes", "log_patterns": [r'"(?P<step>\d+)"']}
    settings["slack"]["users"] = {"ana.lee": "U1"}
    settings["history"]["keep"] = 34_560_000  # Helm writes every number as a float
    settings["receivers"] = [{"name": "pager", "type": "webhook", "url": "http://127.0.0.1/key"}]
    objects = render({"settings": settings})
    (tmp_path / "bot.toml").write_text(settings_text(objects, "bot"))
    settings["collector"]["node"] = "gpuward"
    assert load_config(tmp_path / "bot.toml") == Config(**settings)
    assert list(tomllib.loads(settings_text(objects, "collector"))) == ["collector"]


def test_the_schema_knows_every_section():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]["settings"]["properties"]) == set(Config.model_fields)


@pytest.mark.parametrize(
    ("values", "address", "has_token"),
    [
        ({}, "http://gpuward.ops.svc:8765", True),
        (
            {"settings": {"server": {"tls_cert": "/tls/c"}}, "bot": {"service": {"port": 443}}},
            "https://gpuward.ops.svc:443",
            True,
        ),
        ({"collector": {"settings": {"bot_url": "http://bot:1"}}}, "http://bot:1", True),
        ({"settings": {"collector": {"bot_url": "nats://a:4222"}}}, "nats://a:4222", False),
    ],
)
def test_collectors_are_told_where_the_bot_is(values, address, has_token):
    objects = render(values)
    assert tomllib.loads(settings_text(objects, "collector"))["collector"]["bot_url"] == address
    assert ("GPUWARD_COLLECTOR__TOKEN" in variables(objects, "collector")) == has_token
    scheme = container(objects, "bot")["livenessProbe"]["httpGet"]["scheme"]
    assert (scheme == "HTTPS") == address.startswith("https")


def test_tokens_are_only_in_secrets_and_nodes_get_none_of_slacks():
    objects = render({"tokens": TOKENS | {"link": "link-secret"}})
    assert "-secret" not in json.dumps(objects)
    data = objects["Secret/gpuward-slack"]["data"]
    assert base64.b64decode(data["SLACK_APP_TOKEN"]) == b"xapp-1-secret"
    assert base64.b64decode(objects["Secret/gpuward-link"]["data"]["token"]) == b"link-secret"
    assert "slack" not in json.dumps(pod(objects, "collector")).lower()


def test_with_ones_own_secrets_and_claim_every_rendering_is_the_same():
    values = {
        "tokens": {"existingSecret": "mine", "existingLinkSecret": "my-link"},
        "bot": {"persistence": {"existingClaim": "my-claim"}},
    }
    objects = render(values)
    assert objects == render(values)
    assert not objects.keys() & {"Secret/gpuward-link", "PersistentVolumeClaim/gpuward"}
    assert container(objects, "bot")["envFrom"] == [{"secretRef": {"name": "mine"}}]
    token = variables(objects, "collector")["GPUWARD_COLLECTOR__TOKEN"]
    assert token["valueFrom"]["secretKeyRef"]["name"] == "my-link"


@pytest.mark.parametrize(
    ("values", "replaced"),
    [
        ({}, []),
        ({"settings": {"slack": {"channel": "#other"}}}, ["bot"]),
        ({"tokens": TOKENS}, ["bot"]),
        ({"collector": {"settings": {"watch_xids": False}}}, ["collector"]),
        ({"tokens": {"link": "new"}}, ["bot", "collector"]),
    ],
)
def test_an_upgrade_replaces_only_the_pods_whose_settings_changed(values, replaced):
    old, new = render(), render(values)
    assert [name for name in ("bot", "collector") if pod(old, name) != pod(new, name)] == replaced


def test_the_roles_are_the_documented_ones():
    page = (ROOT / "docs/kubernetes.md").read_text()
    collector, bot = map(yaml.safe_load, re.findall(r"```yaml\n(- \{apiGroups.*?)```", page, re.S))
    objects = render()
    assert objects["ClusterRole/ops:gpuward-collector"]["rules"] == collector
    assert objects["ClusterRole/ops:gpuward-bot"]["rules"] == bot
    reading = render({"rbac": {"allowChanges": False}})["ClusterRole/ops:gpuward-bot"]["rules"]
    assert {verb for rule in reading for verb in rule["verbs"]} <= {"get", "list", "watch"}


def test_a_collector_takes_no_gpu_and_has_the_compose_files_capabilities():
    compose = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["collector"]
    collector = container(render(), "collector")
    assert collector["securityContext"]["capabilities"]["add"] == compose["cap_add"]
    assert "nvidia.com" not in json.dumps(collector["resources"])


def test_a_node_selector_replaces_the_default_one():
    objects = render({"collector": {"nodeSelector": {"pool": "gpu"}}})
    assert pod(objects, "collector")["spec"]["nodeSelector"] == {"pool": "gpu"}


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ({"repository": "hub:5000/gpuward", "tag": "v2"}, "hub:5000/gpuward:v2"),
        ({"repository": "hub:5000/gpuward:v2"}, "hub:5000/gpuward:v2"),
        ({"repository": "gpuward", "tag": "sha256:ab"}, "gpuward@sha256:ab"),
    ],
)
def test_an_image_may_be_named_in_several_ways(image, expected):
    assert container(render({"image": image}), "bot")["image"] == expected


def test_the_default_tag_is_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert container(render(), "bot")["image"] == f"gpuward:{version}"


def test_the_longest_release_name_gives_names_that_fit():
    names = [key.partition("/")[2] for key in render(release="a" * 53) if "Role" not in key]
    assert max(map(len, names)) <= 63


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"settings": {"slak": {}}}, "slak"),
        ({"bot": {"replicas": 2}}, "replicas"),
        ({"settings": {"server": {"token": "a-secret"}}}, "Set tokens.link"),
        ({"collector": {"settings": {"node": "gpu1"}}}, "the name of its node"),
        ({"tokens": TOKENS | {"existingSecret": "mine"}}, "but not both"),
        ({"tokens": {"slackApp": "xapp-1-secret"}}, "without tokens.slackBot"),
        ({"tokens": {"slackBot": "xapp-1-secret"}}, "starts with xoxb-"),
        ({"image": {"repository": "gpuward:1", "tag": "2"}}, "already has a tag"),
    ],
)
def test_a_mistake_is_refused_with_advice(values, advice):
    done = helm("template", "gpuward", values=values)
    assert done.returncode == 1 and advice in done.stderr
    assert "-secret" not in done.stderr
