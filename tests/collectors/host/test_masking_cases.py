"""What is masked and what stays readable. Secrets are joined from parts, for scanners' sake."""

import random
import re
import shlex
import string
import time
from pathlib import Path

import pytest

from collectors.host.masking import mask, mask_command

SECRET = "s3cr3t" + "Value"


def generated(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


def every_way(text):
    """The text masked as a log line, as a shell's script and as separate arguments."""
    return [mask(f"see {text} now"), mask_command(["sh", "-c", text]), mask_command(text.split())]


@pytest.mark.parametrize(
    "name",
    re.findall(
        r"\S+",
        """openai_key hf_auth db_pass hub_token push_to_hub_token api-key mistral_key acme_key key
    apiKey clientSecret accessToken PGPASSWORD MYSQL_PWD SECRET_KEY_BASE OPENAI_API_KEY_2 auth
    token_hf logger.comet.api_key trainer.logger.init_args.api_token webhook_url creds
    aws_access_key_id storage.sas X-Api-Key""",
    ),
)
def test_a_secret_name_hides_its_value_in_every_syntax(name):
    forms = [
        *("--N V", "--N=V", "-N V", "N=V", "++N=V", "--env=N=V", "export N='V'", "N = V", "N: V"),
        *('{"N":"V"}', "{'a': 1, 'N': 'V'}", r"{\"N\": \"V\"}", "['--N', 'V']", "f(N='V', a=1)"),
        *("-H 'N: V'", "https://host/x?a=1&N=V&b=2", "  N .......... V", "environ['N'] = 'V'"),
        shlex.quote("train --N 'V'"),
    ]
    for form in forms:
        text = form.replace("V", SECRET).replace("N", name)
        for shown in every_way(text):
            assert SECRET not in shown, text
            assert name in shown
            assert mask(shown) == shown


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://hooks.slack.com/services/T0/B0/§", "https://hooks.slack.com/services/***"),
        ("https://discord.com/api/webhooks/12/§", "https://discord.com/api/webhooks/***"),
        ("https://a.net/c?sv=2024&sig=§%3D&sp=r", "https://a.net/c?sv=2024&sig=***&sp=r"),
        ("https://a.net/v1?key=plain", "https://a.net/v1?key=***"),
        ("https://a.net/o?X-Amz-Signature=§", "https://a.net/o?X-Amz-Signature=***"),
        ("git+https://§@github.com/a/b@main", "git+https://***@github.com/a/b@main"),
        ("https://§:x-oauth-basic@github.com/a", "https://***:***@github.com/a"),
        ("https://ana:§@github.com/a/b@main", "https://ana:***@github.com/a/b@main"),
        ("postgres://ana:a/§#b?@db:5432/x", "postgres://ana:***@db:5432/x"),
        ("postgres://ana:12/§@db.lab.org/x", "postgres://ana:***@db.lab.org/x"),
        ("Server=db;Pwd=a&§;Database=x", "Server=db;Pwd=***;Database=x"),
        ("--password a,§ --lr 3", "--password *** --lr 3"),
        ("Cookie: a=1; id=§", "Cookie: ***"),
        ("--proxy ana:§@proxy:3128", "--proxy ana:***@proxy:3128"),
        ("the password is §", "the password is ***"),
        ("[('x-api-key', '§')]", "[('x-api-key', ***)]"),
        ("Incorrect API key provided: §", "Incorrect API key provided: ***"),
        ("API key: §", "API key: ***"),
        ("api_keys=['§', '§']", "api_keys=***"),
        ("curl -s -u ana:§ host", "curl -s -u ana:*** host"),
        ("docker login -u ana -p § lab.org", "docker login -u ana -p *** lab.org"),
    ],
)
def test_only_the_secret_part_is_hidden(text, shown):
    text = text.replace("§", SECRET)
    assert mask(text) == mask(shown) == shown
    assert SECRET not in mask_command(["sh", "-c", text])


@pytest.mark.parametrize(
    "secret",
    [
        *(prefix + generated(35) for prefix in ("AIza", "gsk_", "r8_", "nvapi-", "ya29.", "hvs.")),
        "dapi" + generated(32, "0123456789abcdef"),
        "eyJ" + generated(30) + ".eyJ" + generated(20) + "." + generated(43),
        "123456789:" + "AA" + generated(33),
        generated(20) + "/" + generated(19),
        generated(32),
        "-----BEGIN " + "PRIVATE KEY-----\\n" + generated(9) + "\\n-----END PRIVATE KEY-----",
    ],
    ids=lambda secret: secret[:4],
)
def test_a_secret_without_a_name_is_hidden_by_its_shape(secret):
    assert mask(f"cannot use {secret} here") == "cannot use *** here"


@pytest.mark.parametrize(
    "text",
    [
        "--max_tokens 4096 --tokenizer gpt2 --metric_key eval_loss --key_dim 64 --num_passes 2",
        "--pad_token --author ana --eos_token <|im_end|> --image_token <image> --eos_token_id 2",
        "--fim-prefix-token <fim_prefix> --placeholder_token <cat-toy> --instance_token sks",
        "--json-keys text --monitor_key val/acc1 --answer_key answer --num_key_value_heads 8",
        "--average_tokens_across_devices True --use_auth_token True --token_dropout 0.1",
        "--token_file /run/hf --password_file pw.txt --ssh_key_path ~/.ssh/id_ed25519",
        "METRIC_KEY=eval_loss PWD=/home/ana HF_TOKEN=$HF_TOKEN hub_token=None pass_at_k=10",
        "--revision " + generated(40, "0123456789abcdef"),
        "--run_id 123e4567-e89b-42d3-a456-426614174000 GPU-123e4567-e89b-42d3-a456-426614174000",
        "--model TheBloke/Mixtral-8x7B-Instruct-v0_1-GPTQ runs/Dec26_11-07-33_node01/ckpt-500",
        "--data /scratch/" + generated(33) + "/train Qwen2VLForConditionalGenerationWithValueHead",
        "ssh://git@host/a.git docker://ubuntu:22.04@sha256:ab12 http://localhost:8000/a@v1.0",
        "git+https://github.com/a/b@v1.2 abfss://data@lab.dfs.core.windows.net/x",
        "forward pass: 0.31s, time per token: 12ms, eos token: </s>, pass@1: 0.4",
        "--user_token <|user|> --model_key resnet50 --out sk-learn-baseline-experiments-2024",
        "the token is invalid, columns ['token', 'label']",
        "KeyError: 'input_ids' Missing key: model.layers.0.fc1.weight",
        "undefined symbol: _ZN3c104cuda9SetDeviceEabRKNS_6TensorES2_NS_8ArrayRefIlEE",
    ],
)
def test_ordinary_text_stays_readable(text):
    assert mask(text) == mask_command(text.split()) == text


def test_real_trainers_logs_stay_readable():
    logs = list((Path(__file__).parents[1] / "logs/samples").rglob("*.log"))
    lines = [line for log in logs for line in log.read_text(errors="replace").splitlines()]
    assert len(lines) > 1000
    assert [line for line in lines if mask(line) != line] == []


UNITS = [
    *("key=", "max_token=", "a_key=a,", "--key ", "'--key', ", "key=[", 'key="', "cookie: a", "a."),
    *("://a:@", "@a.", "://a@", "eyJ-", "hf_a", "xai-", "-----BEGIN ", "curl ", "Bearer ", "aB3"),
    *(",", "\\", "key ", "/hooks/", "key is ", "=a:", "-\t"),
]


@pytest.mark.parametrize("unit", UNITS)
def test_time_is_linear(unit):
    """Quadratic time would be 256 times as long. CPU time does not depend on other processes."""

    def cpu_s(characters):
        text = "://a:" + unit * (characters // len(unit))
        start = time.thread_time()
        mask_command(["x", text, "--key", text])
        return time.thread_time() - start

    assert cpu_s(24_000) < 60 * cpu_s(1_500) + 0.02
