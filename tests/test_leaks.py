"""Secrets, private files and examples stay out of what is stored and published. Every secret here is made up."""

import argparse
import json
import uuid

import pydantic
import pytest
from omegaconf import OmegaConf
from torch import nn

import keepbest
from keepbest.errors import InputError
from keepbest.executors import calls
from keepbest.planning.jobs import find_checkpoint, plan_evaluation
from keepbest.planning.spec import DriverOrder
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.private_files import private_among
from keepbest.store.records import Link
from tests.support.commands import cli
from tests.support.leaks import git, holding
from tests.support.projects import FRUGAL


@pytest.fixture
def secret():
    """A new one each time, since a process knows those that it has hidden."""
    return f"made-up-{uuid.uuid4().hex}"


DECLARED = """
    class Params(Toy.Params):
        login: __import__("pydantic").SecretStr
        pad_token: str = "endoftext-marker"
        max_tokens: int = 9
    def snapshot(self):
        return {"rows": f"mysql://me:{self.params.login.get_secret_value()}@db.invalid"}
    def setup(self, run):
        super().setup(run)
        login = self.params.login.get_secret_value()
        self.headers = keepbest.State(sent=f"Bearer {login}")
        assert login[::-1] == os.environ["BACKWARDS"] and login in run.snapshot["rows"]
    def eval_step(self, batch):
        assert self.headers.sent[:6:-1] == os.environ["BACKWARDS"]
        return super().eval_step(batch)
"""


@pytest.mark.parametrize("wrap", [str, pydantic.SecretStr])
def test_a_declared_secret_reaches_each_job_and_is_never_stored(project, tmp_path, monkeypatch, secret, wrap):
    recipe = project.add(DECLARED)
    monkeypatch.setenv("BACKWARDS", secret[::-1])
    run = project.train(recipe=recipe, epochs=1, params__login=wrap(secret))
    assert run.state.params.items() >= {"login": "${secret:LOGIN}", "pad_token": "endoftext-marker"}.items()
    with pytest.raises(InputError, match="Set the environment variable LOGIN"):
        project.evaluate()

    monkeypatch.setenv("LOGIN", renewed := secret.upper())
    monkeypatch.setenv("BACKWARDS", renewed[::-1])
    assert project.evaluate() == project.evaluate(reuse=True)
    assert project.train(recipe=recipe, params__login="${secret:LOGIN}").state.changes == ()
    assert not holding([secret, renewed], tmp_path)


def test_a_run_resumes_with_the_command_that_began_it_after_its_secret_is_renewed(project, tmp_path, secret):
    recipe = project.add("    class Params(Toy.Params):\n        source: str")
    project.train(recipe=recipe, epochs=1, params__source=f"mysql://me:{secret}@one.invalid")
    with pytest.raises(InputError, match=r"params\.source") as refusal:
        project.train(recipe=recipe, params__source=f"mysql://me:{secret}@another.invalid")
    assert project.train(recipe=recipe, params__source="mysql://me:renewed@one.invalid").state.step == 20
    assert secret not in str(refusal.value) and not holding([secret], tmp_path)


def test_a_function_gets_its_secrets_and_a_sweep_may_list_only_references(project, tmp_path, monkeypatch, secret):
    (project.folder / "loop.py").write_text(
        "import os, keepbest, torch\ndef train(params):\n"
        "    assert params['api_key'][::-1] == os.environ['BACKWARDS']\n"
        "    with keepbest.open_run() as run: run.save(1, {'val_loss': 1}, model=torch.nn.Linear(1, 1))\n"
    )
    monkeypatch.setenv("BACKWARDS", secret[::-1])
    given = {"recipe": None, "function": f"{project.folder}/loop.py:train", "storage": project.storage} | FRUGAL
    assert keepbest.train(project.config, given | {"params.api_key": secret})["status"] == "finished"
    with pytest.raises(InputError, match=r"sweep\.space lists a secret"):
        calls.sweep_here(project.config, given | {"sweep": {"space": {"params.api_key": [secret]}}})
    assert not holding([secret], tmp_path)


def test_an_error_is_stored_and_shown_without_its_secrets(project, tmp_path, secret):
    project.add(f"    def train_step(self, batch): raise OSError('ftp://me:' + {secret[::-1]!r}[::-1] + '@x.invalid')")
    words = [f"recipe={project.folder}/variant0.py:Variant", "--storage", project.storage, "--inline", "--json"]
    outcome = cli("train", project.config, *words)
    for text in (outcome.out, outcome.err, project.run().state.message):
        assert "ftp://me:${secret}@x.invalid" in text
    assert not holding([secret], tmp_path)


def test_a_loops_parameters_are_stored_without_their_secrets(tmp_path, monkeypatch):
    secret = "made-up-2Ws3Ed4Rf5Tg"

    def train(lr, word, other=secret):
        monkeypatch.setenv("ANY_NAME", f"{other}-from-the-environment")
        monkeypatch.setenv("RATE", lr)
        config = {"top": "${oc.env:ANY_NAME}", "inner": {"url": "https://x.invalid/${top}"}, "lr": "${oc.env:RATE}"}
        arguments = argparse.Namespace(wandb_api_key=word, argv=["--password", f"{word}2"], lr=lr)
        for name, params in {"config": OmegaConf.create(config), "arguments": arguments}.items():
            with keepbest.open_run(f"toy/{name}", storage=tmp_path, params=params) as run:
                run.save(run.restore(model=(model := nn.Linear(1, 1))) + 1, model=model)

    train("0.1", secret)
    train("0.1", secret.upper())
    recorded = keepbest.resolve("toy/config@step=2", tmp_path).params
    assert recorded.pop("top").startswith("${oc.env:ANY_NAME ")
    assert recorded == {"inner": {"url": "https://x.invalid/${oc.env:ANY_NAME}"}, "lr": "0.1"}
    with pytest.raises(InputError, match=r"params\.top"):
        train("0.1", secret, other="another")
    with pytest.raises(InputError, match=r"params\.lr"):
        train("0.2", secret)
    assert not holding([secret, secret.upper()], tmp_path)


READS = """
    def setup(self, run):
        import local
        super().setup(run)
        self.scale = local.SCALE * float(open(os.path.dirname(__file__) + "/scale.txt").read().split()[0])
    def dataset(self, split):
        open(os.path.dirname(__file__) + "/rows.csv").close()
        return super().dataset(split)
    def eval_step(self, batch):
        return super().eval_step(batch | {"x": batch["x"] * self.scale})
"""
PRIVATE = {"local.py": "SCALE = 1  # {}\n", "scale.txt": "1 {}\n", "rows.csv": "name\n{}\n"}


@pytest.fixture
def private(project, secret, request, monkeypatch):
    """A recipe that needs three private files."""
    recipe, kind = project.add(READS), getattr(request, "param", "ignored")
    for name, text in PRIVATE.items():
        (project.folder / name).write_text(text.format(secret))
        (project.folder / name).chmod(0o600 if kind == "closed" else 0o644)
    if kind == "ignored":
        (project.folder / ".gitignore").write_text("\n".join(PRIVATE))
        git(project.folder, "init")
    if kind == "revealing":
        monkeypatch.setenv("SERVICE_TOKEN", secret)
    return recipe


@pytest.mark.parametrize("private", ["ignored", "closed", "revealing"], indirect=True)
def test_a_private_file_is_known_by_its_checksum_and_taken_from_the_project(project, private, secret, home, said):
    run = project.train(recipe=private, epochs=1)
    assert "local.py" in run.start.code.files and set(run.latest.manifest.opened) == {"scale.txt", "rows.csv"}
    assert "keeps only the checksum of local.py" in said()
    before = project.evaluate().record.metrics
    (project.folder / "variant0.py").write_text("raise SystemExit")
    assert project.evaluate(recipe="stored").record.metrics == before
    for name in PRIVATE:
        text = (file := project.folder / name).read_text()
        file.write_text(text.replace("1 ", "2 ") + "\n")
        with pytest.raises(InputError, match=f"only the checksum of {name}.*Put it back"):
            project.evaluate(recipe="stored")
        file.write_text(text)
    assert not holding([secret], project.storage, home)


def test_no_other_command_copies_or_shows_a_private_file(project, private, secret):
    project.train(recipe=private)
    project.average("toy/first@all")
    project.average("toy/first@all", out="toy/again", recipe="stored")
    (project.folder / "local.py").write_text(f"SCALE = 2  # {secret}\n")
    with pytest.raises(InputError, match=r"local\.py differs, and is private") as refusal:
        project.train(recipe=private, epochs=3)
    project.train(recipe=private, run="second", epochs=1)
    shown = cli("diff", "toy/first", "toy/second", "--storage", project.storage, "--json")
    assert list(shown.json["code"]) == ["local.py"]
    assert secret not in shown.out + str(refusal.value) and not holding([secret], project.storage)


def test_include_shares_a_private_file(project, private, secret):
    project.train(recipe=private, epochs=1, include=[str(project.folder / name) for name in PRIVATE])
    assert {file.name for file in holding([secret], project.storage)} == set(PRIVATE)


def test_a_champion_needs_its_private_code_but_not_yesterdays_data(project, private):
    from keepbest.pyfunc import Model

    def promote(run):
        return calls.promote_here(f"toy/{run}", project.storage, FRUGAL, None, "champion", False, False)

    champion = project.train(recipe=private, epochs=1).best
    assert promote("first")["promoted"]
    (project.folder / "rows.csv").write_text("new rows")
    project.train(recipe=private, run="second", epochs=1)
    assert not promote("second")["promoted"] and Model(Link(uri=champion.uri, id=champion.saved.id)).recipe.scale == 1

    (project.folder / "local.py").write_text("SCALE = -1")
    project.train(recipe=private, run="third", epochs=1)
    with pytest.raises(InputError, match=r"cannot be scored with its own code.*local\.py"):
        promote("third")


def test_a_cluster_is_sent_no_secret_and_no_private_file(project, private, secret, tmp_path, monkeypatch):
    from keepbest.executors.launch.submit import _to_share

    project.train(recipe=private, epochs=1)
    checkpoint, password = find_checkpoint("toy", project.storage), {"params.password": f"{secret}2"}
    jobs = [project.plan(recipe=private, **password), plan_evaluation(checkpoint, None, password)]
    project.folder.rename(tmp_path / "elsewhere")
    for job in jobs:
        sent = DriverOrder(do="run", job=_to_share(job)).to_bytes()
        bundle = DriverOrder.model_validate_json(sent).job.bundle
        assert set(bundle.files) == {"toy.py", "variant0.py"}
        assert secret.encode() not in sent and b"${secret:PASSWORD}" in sent
        with pytest.raises(InputError, match=r"local\.py was not sent.*include"):
            UsersCode(bundle)


def test_which_files_are_private(tmp_path):
    files = ["open", "ignored", "tracked", "closed/inside", "inner/ignored by it", "inner/open", ":odd [name]"]
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("")
        (tmp_path / name).chmod(0o640)
    (tmp_path / "link").symlink_to("ignored")
    (tmp_path / "closed").chmod(0o700)
    (tmp_path / ".gitignore").write_text("ignored\ntracked\n*name*\n")
    (tmp_path / "inner/.gitignore").write_text("ignored*\n")
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", "tracked")
    git(tmp_path / "inner", "init")
    assert set(files) - private_among(tmp_path, files) == {"open", "tracked", "inner/open"}
    assert private_among(tmp_path, ["link"]) == {"link"}
    (tmp_path / ".git/config").write_text("[damaged")
    assert private_among(tmp_path, ["open"]) == {"open"}


def test_the_diff_covers_only_the_files_that_the_run_stores(project, private, secret, tmp_path, monkeypatch):
    (project.folder / ".git").rename(tmp_path / ".git")
    (other := tmp_path / "compose.yaml").write_text("fill me in")
    git(tmp_path, "add", "project", "compose.yaml")
    git(tmp_path, "commit", "-m", "all")
    other.write_text(secret)
    (toy := project.folder / "toy.py").write_text(edited := f"{toy.read_text()}# An edit.\n")
    recorded = project.train(recipe=private, epochs=1).start.git
    monkeypatch.chdir(tmp_path)
    with keepbest.open_run("toy/loop", storage=project.storage) as run:
        run.save(1, model=nn.Linear(1, 1))

    assert recorded["left_out"] == ["compose.yaml"] and not holding([secret], project.storage)
    git(tmp_path, "checkout", ".")
    git(tmp_path, "apply", input=recorded["diff"].encode())
    assert toy.read_text() == edited


def test_the_edit_that_takes_a_secret_out_is_not_recorded_nor_is_a_variables_url_in_a_state(
    project, secret, monkeypatch
):
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        self.source = keepbest.State(url=os.environ["DATABASE_URL"])
    def train_step(self, batch):
        assert self.source.url == os.environ["DATABASE_URL"]
        return super().train_step(batch)
""")
    clean = (file := project.folder / "variant0.py").read_text()
    file.write_text(f'{clean}API_KEY = "{secret}"\n')
    for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
        git(project.folder, *step)
    file.write_text(clean)
    monkeypatch.setenv("DATABASE_URL", f"mysql://me:{secret.upper()}@db.invalid")
    assert project.train(recipe=recipe, epochs=1).start.git["left_out"] == ["variant0.py"]
    assert project.train(recipe=recipe).state.step == 20 and not holding([secret, secret.upper()], project.storage)


PEOPLE = """
    def dataset(self, split):
        data = super().dataset(split)
        return [data[n] | {"x": data[n]["x"] * 0 + 0.765625, "name": f"Made-Up-{'Person'}"} for n in range(len(data))]
    def eval_step(self, batch):
        return super().eval_step(batch) | {"label": batch["name"], "prediction": batch["name"]}
"""


def test_examples_are_shown_only_when_asked_for(project):
    def shown(**overrides):
        evaluation = project.evaluate(reuse=True, **overrides)
        assert evaluation.read_inputs().serving and "Worst examples" in evaluation.report_file.read().decode()
        pages = evaluation.report_file.read().decode(), json.dumps(evaluation.read_inputs().model_dump())
        return [text in page for page in pages for text in ("Made-Up-Person", "0.7656")]

    project.train(recipe=project.add(PEOPLE), epochs=1)
    assert not any(shown()) and all(shown(show_examples=True)) and not any(shown())
