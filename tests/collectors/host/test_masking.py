import pytest

from collectors.host.masking import mask, mask_command

SECRET = "s3cr3tValue"


@pytest.mark.parametrize(
    "form",
    [
        *("--hf_token=@@", "--hf-token @@", "WANDB_API_KEY=@@", "OPENAI_KEY=@@", "DB_PASS=@@"),
        *("export AWS_SECRET_ACCESS_KEY='a @@'", "+logger.api_key=@@", "password  = @@"),
        *('{"token": "@@"}', r"{\"token\": \"@@\"}", 'token="@@', "['--hf_token', '@@']"),
        *("Authorization: Bearer @@", "Authorization: token @@", "https://host/x?token=@@&a=1"),
        *("postgres://ana:@@@db/x", "redis://:@@@db", "https://ana@lab.org:a@@@b@host/x"),
        pytest.param("https://aws:" + "@@" * 100 + "@host/simple", id="long-password"),
        *("using hf_@@@@", "xoxb-1-@@", "https://ghp_@@@@@host/x", "wandb login @@@@@@@@"),
    ],
)
def test_secrets_are_hidden(form):
    text = form.replace("@@", SECRET)
    for shown in (mask(f"see {text}"), mask_command(["bash", "-c", text])):
        assert SECRET not in shown
        assert "***" in shown


@pytest.mark.parametrize(
    "text",
    [
        "python train.py --max_tokens 512 --max_new_tokens=64 --tokenizer gpt2 --tokenizer_name=t5",
        "python train.py --eos_token </s> --pad_token=[PAD] --metric_key=loss --use_token --fp16",
        "tokens/s: 1200 loss_per_token=1.9 ms/token: 3.2",
        "https://host:8080/a@b git@host:lab/repo.git task-specific-learning-rate-schedule",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask(text) == text
    assert mask_command(text.split()) == text


@pytest.mark.parametrize(
    "form", ["--opts DB.PASSWORD §", "--set api_key §", "--db postgres://u:12/§@db/x", "--s3_key §"]
)
def test_a_short_secret_is_hidden_by_what_precedes_it(form):
    assert "Tr0ub4dor" not in mask_command(["train", *form.replace("§", "Tr0ub4dor").split()])


def test_a_secret_argument_is_hidden_whole():
    argv = ["train", "--password", "a b;c", "--hf_token=d e,f", "--note", "two words"]
    assert mask_command(argv) == "train --password *** --hf_token=*** --note 'two words'"


@pytest.mark.parametrize(
    "unit", ["a", "-", " -", "'-", "token", "token ", "token:", "://a:", "://", "sk-", " ", ":"]
)
@pytest.mark.parametrize("start", ["--token", "://"])
def test_long_lines_are_masked_to_their_end(start, unit):
    """A pattern that backtracks would take minutes here, and meet the suite's time limit."""
    line = start + unit * (100_000 // len(unit))
    assert mask(f"{line} x y WANDB_API_KEY={SECRET}").endswith("WANDB_API_KEY=***")
