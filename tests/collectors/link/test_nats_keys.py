"""Logging in to a real NATS server with an nkey, a creds file or a client certificate."""

import base64
import json
import os
import re
import time

import pytest

from bot.config import Config
from bot.doctor.network import check_nats
from bot.nats.access import bot_access
from collectors.common.settings import ConfigError
from collectors.events import ProgressEvent
from tests.support.nats import documented_users
from tests.support.processes import until

nkeys = pytest.importorskip("nkeys")
heavy = pytest.mark.heavy


class Key:
    def __init__(self, role=nkeys.PREFIX_BYTE_USER):
        self.seed = nkeys.encode_seed(os.urandom(32), role).decode()
        self._pair = nkeys.from_seed(self.seed.encode())
        self.public = self._pair.public_key.decode()

    def vouch_for(self, key, kind, **claims):
        """A JWT, as `nsc` would issue it."""

        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

        body = {"iss": self.public, "sub": key.public, "iat": int(time.time()) - 60}
        body["nats"] = {"type": kind, "version": 2, **claims}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
        signed = ".".join(encode(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{encode(self._pair.sign(signed.encode()))}"


def creds(account):
    user = Key()
    jwt = account.vouch_for(user, "user", subs=-1, data=-1, payload=-1)
    return (
        f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
        "************************* IMPORTANT *************************\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed}\n------END USER NKEY SEED------\n"
    )


def saved(path, text):
    path.write_text(text)
    return path


async def arrives(hub, link, step=1):
    await link.publish(ProgressEvent(time=time.time(), node="gpu2", run="a", step=step))
    return await until(lambda: step in hub.applied_steps())


@heavy
async def test_nkeys_with_the_manuals_permissions(servers, idle_hub, dial, tmp_path):
    keys = {"gpuward": Key(), "gpu2": Key(), "stranger": Key()}
    files = {name: saved(tmp_path / name, f"{key.seed}\n") for name, key in keys.items()}
    login = r'user: "(\w+)", password: "[^"]+"'
    users = re.sub(login, lambda user: f"nkey: {keys[user[1]].public}", documented_users("gpu2"))
    await servers.start(settings=users)
    hub = await idle_hub.start(nats_url=servers.url, nats_creds_file=files["gpuward"])
    assert await arrives(hub, dial(bot_url=servers.url, nats_creds_file=files["gpu2"]))
    with pytest.raises(ConfigError, match=r"refused the credentials.*collector\.nats_creds_file"):
        await dial(bot_url=servers.url, nats_creds_file=files["stranger"]).task
    config = Config(
        server={"nats_url": servers.url, "nats_creds_file": files["gpuward"]},
        collector={"bot_url": servers.url, "node": "gpu2", "nats_creds_file": files["gpu2"]},
    )
    results = [(each.check, each.status) async for each in check_nats(config)]
    assert results == [("nats", "ok"), ("link", "ok")]


@heavy
async def test_a_creds_file_is_read_again_for_each_connection(
    servers, idle_hub, dial, tmp_path, caplog
):
    operator = Key(nkeys.PREFIX_BYTE_OPERATOR)
    system, account = Key(nkeys.PREFIX_BYTE_ACCOUNT), Key(nkeys.PREFIX_BYTE_ACCOUNT)
    limits = dict.fromkeys(["subs", "data", "payload", "conn"], -1)
    storage = dict.fromkeys(["disk_storage", "streams", "consumer"], -1)
    await servers.start(
        settings=f"""
        operator: {saved(tmp_path / "operator", operator.vouch_for(operator, "operator"))}
        system_account: {system.public}
        resolver: MEMORY
        resolver_preload: {{
          {system.public}: {operator.vouch_for(system, "account", limits=limits)}
          {account.public}: {operator.vouch_for(account, "account", limits=limits | storage)}
        }}"""
    )
    bots = saved(tmp_path / "bot.creds", creds(account))
    nodes = saved(tmp_path / "gpu2.creds", creds(account).replace("\n", "\r\n"))
    hub = await idle_hub.start(nats_url=servers.url, nats_creds_file=bots)
    assert await arrives(hub, link := dial(bot_url=servers.url, nats_creds_file=nodes))

    nodes.unlink()
    servers.kill("n0")
    await servers.revive("n0")
    await until(lambda: "gpu2.creds cannot be read" in caplog.text)
    saved(nodes, creds(Key(nkeys.PREFIX_BYTE_ACCOUNT)))
    await until(lambda: "refused the credentials" in caplog.text)
    saved(nodes, creds(account))
    assert await arrives(hub, link, 2)
    assert not re.search("SU[A-Z2-7]{56}|eyJ", caplog.text + repr(bot_access(hub.config)))


@heavy
async def test_client_certificates_name_their_users(servers, idle_hub, dial, certify, tmp_path):
    cert, key = certify("server")
    pairs = {name: certify(name, f"DNS:{name}") for name in ["gpuward", "gpu2", "stranger"]}
    known = saved(tmp_path / "ca", pairs["gpuward"][0].read_text() + pairs["gpu2"][0].read_text())
    tls = f'cert_file: "{cert}", key_file: "{key}", ca_file: "{known}", verify_and_map: true'
    users = re.sub(r', password: "[^"]+"', "", documented_users("gpu2"))
    await servers.start(settings=f"tls {{ {tls} }}\n{users}")

    def shown(name):
        return dict(zip(["nats_cert", "nats_key"], pairs[name], strict=True))

    both = saved(tmp_path / "both.pem", "".join(path.read_text() for path in pairs["gpuward"]))
    hub = await idle_hub.start(nats_url=servers.url, nats_ca_file=cert, nats_cert=both)
    node = {"bot_url": servers.url, "ca_file": cert, "token": None}
    assert await arrives(hub, dial(**node, **shown("gpu2")))
    for wrong in [{}, shown("stranger")]:
        with pytest.raises(ConfigError, match=r"client certificate.*collector\.nats_cert"):
            await dial(**node, **wrong).task
    with pytest.raises(ConfigError, match="does not allow"):
        await dial(**node, **shown("gpu2"), node="gpu3").task


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"nats_creds_file": "missing"}, r"nats_creds_file: .*missing cannot be read"),
        ({"nats_creds_file": "bot.pem"}, r"nats_creds_file: .* holds no user's seed"),
        ({"nats_creds_file": "seed", "nats_user": "u", "nats_password": "p"}, "one or the other"),
        ({"nats_cert": "bot.pem"}, r"nats_cert: cannot use .*server\.nats_key"),
        ({"nats_cert": "bot.pem", "nats_key": "missing"}, r"nats_key: .*missing cannot be read"),
        ({"nats_key": "bot.key"}, r"nats_key is set without server\.nats_cert"),
    ],
)
def test_a_file_that_will_not_do_is_refused_at_the_start(
    certify, tmp_path, monkeypatch, settings, said
):
    certify()
    saved(tmp_path / "seed", Key().seed)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=said):
        bot_access(Config(server={"nats_url": "nats://127.0.0.1", **settings}))
