"""Encrypted links, and each way of setting one up wrongly."""

import pytest

from bot.config import ServerSettings
from bot.http.client import BotError, connect
from collectors.common.settings import ConfigError
from tests.support.processes import until


def https(hub):
    return hub.url.replace("http:", "https:")


async def test_collectors_and_terminals_trust_the_ca_file(idle_hub, dial, certify, tmp_path):
    cert, key = certify()
    hub = await idle_hub.start(tls_cert=cert, tls_key=key)
    pasted = tmp_path / "ca.pem"
    pasted.write_text(f"\ufeff{cert.read_text()}", newline="\r\n")
    dial(bot_url=https(hub), ca_file=pasted)
    await until(lambda: "gpu2" in hub.bus.collectors)

    elsewhere = ServerSettings(admin_token="admin")
    async with connect(elsewhere, https(hub), cert) as bot:
        assert await bot.gpus() == []
    async with connect(elsewhere, https(hub)) as bot:
        with pytest.raises(BotError, match="is not trusted"):
            await bot.gpus()


@pytest.mark.parametrize("fault", ["no-ca-file", "another-authority", "another-name"])
async def test_a_certificate_that_fails_ends_a_new_collector(idle_hub, dial, certify, fault):
    cert, key = certify(valid_for="DNS:elsewhere") if fault == "another-name" else certify()
    hub = await idle_hub.start(tls_cert=cert, tls_key=key)
    ca_file = {"another-authority": certify("other")[0], "another-name": cert}.get(fault)
    with pytest.raises(ConfigError, match=r"is not trusted: .*collector\.ca_file"):
        await dial(bot_url=https(hub), ca_file=ca_file).task
    assert not hub.bus.collectors


async def test_plain_http_to_a_tls_port_gets_a_hint(idle_hub, dial, certify, caplog):
    cert, key = certify()
    cert.write_text(cert.read_text() + key.read_text())
    await idle_hub.start(tls_cert=cert)
    dial()
    await until(lambda: "use https://" in caplog.text, what=lambda: caplog.text)


async def test_tls_to_a_plain_port_gets_a_hint(hub, dial, caplog):
    dial(bot_url=https(hub))
    await until(lambda: "use http://" in caplog.text, what=lambda: caplog.text)


async def test_unusable_files_are_named(idle_hub, dial, certify, tmp_path):
    (cert, key), (_, other_key) = certify(), certify("other")
    for server, complaint in [
        ({"tls_cert": tmp_path / "absent"}, "tls_cert: .*absent cannot be read"),
        ({"tls_cert": cert, "tls_key": other_key}, "its own key"),
        ({"tls_key": key}, "without server.tls_cert"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            await idle_hub.start(**server)
        await idle_hub.stop()
    for settings, complaint in [
        ({"bot_url": https(idle_hub), "ca_file": key}, "holds no certificate"),
        ({"bot_url": https(idle_hub), "ca_file": tmp_path / "absent"}, "cannot be read"),
        ({"ca_file": cert}, "not encrypted"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            dial(**settings)
