import json
from pathlib import Path

import pytest

import keepbest
from keepbest.config.loading import load_config, parse_overrides
from keepbest.config.params import settle_params
from keepbest.errors import InputError
from tests.support.commands import cli

CLEAN = """\
experiment: digits
recipe: recipe.py:Classifier
storage: dépôt de modèles
params:
  lr: 1e-3
epochs: 10
batch_size: 48
checkpoint:
  metric: val_loss
  mode: min
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text=CLEAN, *overrides):
        file = tmp_path / "my prôject" / "config.yaml"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(file, parse_overrides(overrides))

    return write_and_load


def test_scientific_notation_is_a_float_in_a_file_and_in_an_override(load):
    assert load().config.params == {"lr": 0.001}
    config = load(CLEAN, "params.lr=3e-4", "epochs=null", "steps=1e5").config
    assert (config.params, config.steps) == ({"lr": 0.0003}, 100_000)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        (CLEAN + "\x1a").encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").encode(),
        f"---\n# A comment\n{CLEAN}timeouts:\n...\n".replace("min", "MIN").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(load, data):
    assert load(data).config == load().config


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"Question:\xa0{},\xa0-\xa0"', "Question:\xa0{},\xa0-\xa0"),
        ("'a\xa0\n    \xa0b'", "a\xa0 \xa0b"),
        ("un,\xa0deux -\xa0trois\xa0#4", "un,\xa0deux -\xa0trois\xa0#4"),
        ("|\n    \xa0a:\xa0b\xa0\n    \xa0c", "\xa0a:\xa0b\xa0\n\xa0c\n"),
        ("|\n\xa0 \xa0 a\n\xa0 \xa0 b", "a\nb\n"),
        ("[a,\xa0b]", ["a", "b"]),
        ('"' + "[" * 300 + '"', "[" * 300),
    ],
    ids=range(7),
)
def test_a_value_keeps_every_character(load, written, value):
    assert load(CLEAN.replace("1e-3", written)).config.params == {"lr": value}


def test_variables_in_paths_are_expanded_and_unset_ones_refused(load, tmp_path, monkeypatch):
    class Params(keepbest.Params):
        data: Path

    monkeypatch.setenv("RUNS", str(tmp_path))
    monkeypatch.setenv("KEEPBEST_STORAGE", "${RUNS}/default")
    given = ["params={data: $RUNS/data}", "recipe=${RUNS}/a.py:A", "init_from=$RUNS/a/checkpoints/step-00000001"]
    loaded = load(CLEAN.replace("dépôt de modèles", "${RUNS}/store").replace("  lr: 1e-3\n", ""), *given)
    config = loaded.config

    assert (config.storage, config.recipe) == (f"{tmp_path}/store", f"{tmp_path}/a.py:A")
    assert config.init_from.ref == f"{tmp_path}/a/checkpoints/step-00000001"
    assert settle_params(Params, config.params, loaded.origins) == {"data": f"{tmp_path}/data"}
    assert load(CLEAN, "storage=null").config.storage == f"{tmp_path}/default"
    for path in (
        "${UNSET}/store",
        "$unset/store",
        "run-$UNSET",
        "run-$unset",
        "a$$b",
        "${oc.env:RUNS}",
        "${RUNS:-x}",
        "${RUNS",
    ):
        with pytest.raises(InputError, match=r"is not set|cannot expand"):
            load(CLEAN, f"storage={path}")


def test_a_folder_that_has_a_variables_name_keeps_it(load, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNS", "/elsewhere")
    for name in ("${RUNS}", "us$dollars"):
        (tmp_path / "my prôject" / name).mkdir(parents=True)
    for path in ("${RUNS}/store", "us$dollars", "cost$5"):
        assert load(CLEAN.replace("dépôt de modèles", path)).config.storage == f"{tmp_path}/my prôject/{path}"


@pytest.mark.parametrize("name", ["2026-01-05", "007", "no", "true", "1e3", "1.10", "0x1F", "été"])
def test_names_stay_as_typed(load, name):
    config = load(CLEAN.replace("digits", name) + f"run: {name}\ndevice: GPU\n").config
    assert (config.experiment, config.run, config.device) == (name, name, "gpu")
    assert load(CLEAN, f"run={name}").config.run == name


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("x=a: b #c", "a: b #c"),
        ("x=[1, 2]", [1, 2]),
        ("x=007", "007"),
        ("x=-2", -2),
        ("x=true", True),
        ("x=", ""),
        ("x=a=*", "a=*"),
    ],
)
def test_override_values(word, value):
    assert parse_overrides([word]) == {"x": value}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("epochs", "epoch"), r'config.yaml:6: unknown key "epoch". Did you mean "epochs"\?'),
        (
            CLEAN + "  keep_bset: 1",
            r'config.yaml:11: unknown key "checkpoint.keep_bset". Did you mean "checkpoint.keep_best"',
        ),
        (CLEAN + "keep_best: 1", r'config.yaml:11: unknown key "keep_best". It belongs at "checkpoint.keep_best"'),
        (CLEAN + "  seed: 1", r'config.yaml:11: .* It belongs at "seed"'),
        (CLEAN + "lr: 1", r'belongs at "params.lr"'),
        (CLEAN + "checkpoint.keep_best: 1", "nest it"),
        (CLEAN + "epochs: 3", r'config.yaml:11: "epochs" is repeated; it was set on line 6'),
        (CLEAN + "workers: true", r"config.yaml:11: workers should be a number"),
        (CLEAN + "workers: 5", "does not split evenly over 5 workers. Use 45 or 50"),
        (CLEAN + "steps: 5", "either epochs or steps"),
        (CLEAN + "device: tpu", "device should be 'auto', 'cpu' or 'gpu', not 'tpu'"),
        (CLEAN + "run: ../up", r"config.yaml:11: run: .* cannot name a run"),
        (CLEAN + "run: a/b", "cannot name a run"),
        (CLEAN.replace("  mode: min\n", ""), r"config.yaml:8: checkpoint: metric and mode go together"),
        (CLEAN.replace("  lr", "\tlr"), "config.yaml:5: .*Indent with spaces"),
        (CLEAN + "seed: !!python/object/apply:os.getpid []", "tag .* is not supported"),
        (CLEAN.encode("cp1252"), "config.yaml:3: .*Save the file as UTF-8"),
        (CLEAN.encode("utf-16-le"), "byte order mark. Save the file as UTF-8"),
        ("seed: 1".encode("utf-16-be"), "byte order mark. Save the file as UTF-8"),
        (CLEAN.encode("utf-32"), "Save the file as UTF-8"),
        ("", "is not a config"),
        ("a: " + "[" * 100_000, "nested over 32 levels"),
        ("".join(" " * depth + "a:\n" for depth in range(500)), "nested over 32 levels"),
        ("a: &a [*a]", "nested over 32 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)), "aliases expand"),
        ("# padding\n" * 30_000, "over 256 KiB"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_config_is_refused_with_its_place_and_fix(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_relative_paths_start_at_the_config_or_at_the_current_folder_for_overrides(load, tmp_path, monkeypatch):
    class Params(keepbest.Params):
        data: Path
        extra: list[Path]
        default: Path = Path("cache")

    monkeypatch.chdir(tmp_path)
    text, project = CLEAN.replace("lr: 1e-3", "data: ../data"), tmp_path / "my prôject"
    loaded = load(text, "params.extra=[here]")

    assert loaded.config.storage == f"{project}/dépôt de modèles"
    assert load(text, "storage=./out").config.storage == f"{tmp_path}/out"
    assert settle_params(Params, loaded.config.params, loaded.origins) == {
        "data": f"{tmp_path}/data",
        "extra": [f"{tmp_path}/here"],
        "default": f"{project}/cache",
    }


def test_an_unknown_parameter_is_refused_with_its_line(load):
    class Params(keepbest.Params):
        lrs: float = 0.1

    loaded = load()
    with pytest.raises(InputError, match=r'config.yaml:5: unknown key "params.lr". Did you mean "params.lrs"'):
        settle_params(Params, loaded.config.params, loaded.origins)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs", "Write KEY=VALUE"),
        ("wokers=2", 'override: unknown key "wokers". Did you mean "workers"'),
        ("epochs.x=2", '"epochs" is not a mapping'),
        ("recipe=missing.py:Toy", "There is no recipe file"),
        ("recipe=no.such.module:Toy", 'There is no module "no.such.module"'),
        ("recipe=toy.py", "Write file.py:ClassName"),
        ("storage=/proc/keepbest", "Cannot write to /proc/keepbest"),
    ],
)
def test_bad_input_ends_train_with_status_2_before_anything_starts(project, home, override, message):
    outcome = cli("train", project.config, override, "--json")
    assert outcome.status == 2 and message in outcome.err and message in json.loads(outcome.out)["error"]
    assert not home.exists()


@pytest.mark.parametrize(
    "cluster",
    [
        "{address: 'http://me:hush@head:8265'}",
        "{address: head, runtime_env: {pip: ['git+https://hush@example.invalid/repository']}}",
        "{address: head, runtime_env: {env_vars: {AWS_SECRET_ACCESS_KEY: hush}}}",
    ],
)
def test_a_secret_in_the_cluster_block_is_refused_without_being_repeated(load, cluster):
    with pytest.raises(InputError, match="looks like a secret") as refusal:
        load(f"{CLEAN}cluster: {cluster}")
    assert "hush" not in str(refusal.value)


def test_another_metric_does_not_silently_keep_the_old_direction(load, project):
    load(CLEAN, "checkpoint.metric=val_accuracy", "checkpoint.mode=max")
    with pytest.raises(InputError, match="mode is still min"):
        load(CLEAN, "checkpoint.metric=val_accuracy")

    project.train(epochs=1, promote={"metric": "test_loss", "mode": "min"})
    outcome = cli("promote", "toy", "metric=test_accuracy", "--storage", project.storage)
    assert outcome.status == 2 and "Give mode=min or mode=max too" in outcome.err
