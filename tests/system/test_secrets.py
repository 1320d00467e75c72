"""What counts as a secret, in names and in text. Every secret here is made up."""

import json
import os
import pickle

import pydantic
import pytest

import keepbest
from keepbest.config.params import revealed, settle_params
from keepbest.errors import InputError
from keepbest.system.secrets import alike, hide, holds_secret, is_secret, redact, reveal

SECRET = "made-up-4Hd8Kq2Zp6Wn"


@pytest.mark.parametrize(
    "name",
    [
        *("token", "hf_token", "slackToken", "--api-key", "wandb_api_key", "OPENAI_KEY", "password", "PGPASSWORD"),
        *("client_secret", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD_PROD", "db_pass", "Authorization", "X-Amz-Signature"),
    ],
)
def test_these_names_hold_secrets(name):
    assert is_secret(name, SECRET)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, SECRET) for name in ("pad_token", "max_tokens", "tokenizer", "eos_token", "monkey", "model")),
        ("image_token", "<|reserved_special_token_0|>"),
        ("lang_token", "eng_Latn"),
        ("placeholder_token", "sks_dog1"),
        ("signature", "serving_default"),
        ("credentials", {"region": "us-east-1"}),
        ("labels", ["password", "billing"]),
        ("token_pooling", "attention_weighted"),
        ("metric_key", "val_top5_accuracy"),
        ("s3_key", "data/9f8e7d6c5b4a39281706/train.parquet"),
        ("forward_pass", "checkpointed_twice"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/account.json"),
        ("PWD", "/tmp/a1b2c3d4e5f6g7h8"),
        ("password", ""),
    ],
)
def test_these_do_not(name, value):
    assert hide({name: value}) == {name: value}


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgresql://me:{}@db.invalid:5432/rows",
        "redis://:{}@cache.invalid",
        "s3://AKIA:ab/{}@bucket/x",
        "mysql://me:p@{}@db.invalid/rows",
        "git+https://{}@example.invalid/repo.git",
        "403 for url: https://example.invalid/a.tar?X-Amz-Expires=60&X-Amz-Signature={}",
        "url='https://example.invalid/rows?api_key={}&page=2'",
        "host=db.invalid password={} dbname=rows",
        "DefaultEndpointsProtocol=https;AccountKey={};EndpointSuffix=x",
        "Namespace(lr=0.1, hub_token='{}')",
        "{{'Authorization': 'Bearer {}'}}",
        "Authorization: Bearer {}",
        "Authorization: Token {}",
        "X-Api-Key: {}",
        'API_KEY = "{}"',
        "postgresql://me@corp:{}@db.invalid/rows",
        "python fetch.py --api-key {} --lr 3",
        "Command '['fetch', '--token', '{}']' returned 1",
    ],
)
def test_a_secret_that_nobody_declared_is_given_away_by_its_place(text):
    secret = f"Zx81Qw{abs(hash(text)):020}"  # Each is new, since a process knows those that it has hidden.
    redacted = redact(text.format(secret))
    assert secret not in redacted and "${secret}" in redacted and redact(redacted) == redacted
    hidden = hide({"source": text.format(secret)}, "params")
    assert secret not in json.dumps(hidden) and hide(json.loads(json.dumps(hidden)), "params") == hidden
    assert reveal(hidden, "params") == {"source": text.format(secret)}


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:5000/#/models/digits@champion",
        "abfs://container@account.dfs.core.windows.net/runs",
        "ssh://git@example.invalid/repo.git",
        "/store/digits/first@step=120 max_tokens=128000000000 pad_token='endoftext-marker'",
        'connect(password=os.environ["PASSWORD"], token=None, secret=read())',
        'f"postgresql://me:{password}@db.invalid"',
        "KeyError: '9f8e7d6c5b4a39281706'",
        "    api_key: pydantic.SecretStr\n    hf_token = self.params.hf_token",
        "Invalid password: must be longer. Basic authentication failed.",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


def test_the_value_of_a_variable_is_found_anywhere_unless_it_is_a_word(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "made/up+7Jd2Lm0Qq1Ee")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("DATABASE_URL", "mysql://me:made-up-0Aa9@db.invalid")
    text = "botmade/up+7Jd2Lm0Qq1Ee /made%2Fup%2B7Jd2Lm0Qq1Ee/ postgres refused made-up-0Aa9"
    assert redact(text) == "bot${secret:SERVICE_TOKEN} /${secret}/ postgres refused ${secret}"


def test_a_name_speaks_for_all_below_it_and_a_flag_for_the_next_word():
    given = {"credentials": {"wandb": "abc1def2ghi3"}, "argv": ["--password", "def", "api_key", "jkl4mno5pqr6"]}
    assert hide(given, "params") == {
        "credentials": {"wandb": "${secret:CREDENTIALS_WANDB}"},
        "argv": ["--password", "${secret:ARGV_1}", "api_key", "${secret:ARGV_3}"],
    }


def test_only_secrets_may_differ():
    recorded = {"url": "mysql://me:${secret:A}@one/rows", "key": "${secret}"}
    assert alike(recorded, {"url": "mysql://me:${secret:B}@one/rows", "key": "as an earlier release stored it"})
    assert not alike(recorded, recorded | {"url": "mysql://me:${secret:A}@another/rows"})
    assert not alike(recorded, recorded | {"key": None})


class Database(pydantic.BaseModel):
    host: str = "db.invalid"
    login: pydantic.SecretStr = pydantic.SecretStr("made-up-default-1")


class Params(keepbest.Params):
    lr: float = 0.1
    user: pydantic.SecretStr = pydantic.Field(pydantic.SecretStr("made-up-default-2"), min_length=8)
    database: Database = Database(login="made-up-default-3")
    spares: tuple[pydantic.SecretBytes, ...] = ()
    url: str = "sqlite://"


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"database": {"host": "other.invalid"}},
        {"user": "made-up-given-1", "database": {"login": "made-up-given-2"}, "spares": ["made-up-given-3"]},
        {"url": "mysql://me:made-up-given-4@db.invalid"},
    ],
)
def test_parameters_reach_a_worker_whole_and_json_without_their_secrets(given):
    recorded = settle_params(Params, given, {})
    assert "made-up" not in json.dumps(recorded) and recorded["lr"] == 0.1
    assert revealed(Params, pickle.loads(pickle.dumps(recorded))) == Params(**given)


def test_a_later_job_takes_a_default_from_the_recipe_and_a_given_secret_from_the_environment(monkeypatch):
    monkeypatch.setenv("USER", "me")
    given = {"user": "made-up-given-5", "database": {"host": "other.invalid"}}
    stored = json.loads(json.dumps(settle_params(Params, given, {})))
    with pytest.raises(InputError, match=r"params\.user holds a secret.*PARAMS_USER"):
        settle_params(Params, stored, {})
    monkeypatch.setenv("PARAMS_USER", "made-up-renewed")
    again = settle_params(Params, stored, {})
    assert again == stored and revealed(Params, again) == Params(**given | {"user": "made-up-renewed"})


def test_the_rest_of_a_default_that_holds_a_secret_is_recorded_and_holds_later(monkeypatch):
    def with_default(length):
        class Mine(keepbest.Params):
            data: dict = {"length": length, "source": {"hf_token": os.environ.get("ANY_NAME")}}

        return Mine

    monkeypatch.setenv("ANY_NAME", "made-up-default-4")
    stored = json.loads(json.dumps(settle_params(with_default(128), {}, {})))
    assert stored == {"data": {"length": 128, "source": {"hf_token": "${secret^2}"}}}
    again = settle_params(with_default(512), stored, {})
    assert again == stored and revealed(with_default(512), again).data == with_default(128)().data
    monkeypatch.delenv("ANY_NAME")
    with pytest.raises(InputError, match=r"params\.data\.source\.hf_token.*now gives nothing"):
        settle_params(with_default(128), stored, {})


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ('DB = "postgresql://me:made-up-8@db.invalid"', True),
        ("db:\n  password: made-up-8\n", True),
        ('{"api_key": "made-up-8"}', True),
        ("login(password=args.password, token=self.params.hf_token)  # Or https://user:password@host.", False),
        ("curl --api-key $API_KEY_2 --token <your-token-1>", False),
    ],
)
def test_a_file_holds_a_secret_only_if_it_spells_one_out(text, holds):
    assert holds_secret(text.encode()) == holds


def test_a_refusal_does_not_repeat_a_secret():
    with pytest.raises(InputError, match=r"params\.user") as refusal:
        settle_params(Params, {"user": "short1"}, {})
    assert "short1" not in str(refusal.value)
