"""Variables from a file that leaves a space or a carriage return after each value."""

import pytest

from bot.config import load_config


@pytest.mark.parametrize("padding", [" ", "\r", " \r\n", "\t"])
def test_padding_changes_no_setting(monkeypatch, tmp_path, padding):
    (file := tmp_path / "config.toml").write_text('[slack]\nchannel = "#gpus"\n')
    variables = {
        "CONFIG": str(file),
        "RULES__STALL__ENABLED": "false",
        "RULES__STALL__AFTER": "20m",
        "COLLECTOR__SCHEDULER": "slurm",
        "SLACK__ADMINS": "U024BE7LH,U024BE7LJ",
        "SLACK__CHANNEL": "",
    }
    configs = []
    for after in ("", padding):
        for name, value in variables.items():
            monkeypatch.setenv(f"GPUWARD_{name}", value + after)
        configs.append(load_config(None))
    assert configs[1] == configs[0]
    assert (configs[1].rules.stall.enabled, configs[1].slack.channel) == (False, "#gpus")
