"""The code in the README and in docs/ is run as it stands.

Each page is followed from top to bottom, with `--inline` added to its jobs, and with short runs. A block is run unless
`NOT_RUN` names it, and then it is checked against the product. So a new block or page needs nothing here if it works,
and fails if it does not. A `text` block is what the shell block before it prints, but for numbers and line breaks.
"""

import ast
import gzip
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import BaseModel

import keepbest
from keepbest.cli.main import app
from keepbest.config import parsing
from keepbest.config.loading import load_config, parse_overrides
from keepbest.config.schema import Config, Evaluating
from keepbest.results.wording import overlap_in_words
from keepbest.store.records import Overlap
from keepbest.store.references import parse_reference
from keepbest.system.logs import Progress
from keepbest.tracking.servers.addresses import serving_lines
from tests.support import frameworks
from tests.support.commands import BIN, REPOSITORY, blocks, cli, command, finish
from tests.support.commands import start as start_command
from tests.support.language import write_corpus
from tests.support.views import artifact_rows, mlflow_client, mlflow_runs

PAGES = {file.stem: file for file in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}
FENCED = re.compile(r"(?ms)^ *(?:```|~~~)([^\n]*)\n(.*?)^ *(?:```|~~~)")
COMMANDS = {name for name in app if not name.startswith("-")}
JOBS = {"train", "evaluate", "predict", "compare", "promote", "sweep", "average", "retrain", "backfill", "monitor"}
SERVERS = {"demo", "up", "doctor", "sync"}

# How a command or a block of Python begins, and the test that does the same with real servers, if there is one.
NOT_RUN = {
    "keepbest up": "flows/test_service.py",
    "keepbest sync": "tracking/test_tensorboard.py",
    "tensorboard": None,
    "keepbest doctor": "flows/test_service.py",
    "keepbest train own.yaml": "test_docs.py",
    "keepbest train configs/roberta.yaml": "flows/test_cluster.py",
    "keepbest evaluate roberta@best": "flows/test_cluster.py",
    "keepbest train configs/cluster.yaml": None,
    "python -m pdb": "cli/test_inline.py",
    "python -m cProfile": "cli/test_inline.py",
    "git apply": "training/test_accept_and_fork.py",
    "prefect deployment run": "flows/test_service.py",
    "from prefect.automations": "flows/test_service.py",
    "mlflow models serve": "flows/test_serving.py",
    "import mlflow": "flows/test_service.py",
    'eval "$(keepbest env)"': "flows/test_service.py",
    "export ": None,
    "pip install": None,
    "docker build": None,
    "kubectl ": None,
    "make ": None,
    ".venv/bin/pytest --standin": "devices/test_selection.py",
}


def shell(script, folder="."):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commands_in(block):
    """Each command of a shell block, without its comment."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in block.splitlines())
    return [part for line in lines if line for part in re.split(r" (?:&&|\|) ", line)]


def without_numbers(text):
    """Times, scores and the names that are made of a time differ from one machine to the next."""
    return re.sub(r"\d{8}-\d{6}-\w{6}|[-+]?\d[\d,.]*", "0", " ".join(text.split()))


def interrupted(words):
    """Ctrl-C, once the command has shown some steps."""
    process, shown = start_command(*words), ""
    while shown.count("\nstep ") < 2 and (line := process.stderr.readline()):
        shown += line
    process.send_signal(signal.SIGINT)
    outcome = finish(process)
    outcome.err = shown + outcome.err
    return outcome


class Reader:
    """Someone who types a page's examples, in the current folder."""

    def __init__(self, page):
        self.left = FENCED.findall(PAGES[page].read_text())
        self.names = {}  # What the page's Python has defined.
        self.shorter = {}  # Overrides to add, by the config that a command names.
        self.replaced = {}  # What the test has in place of the reader's own bucket.
        self.shortens_project = True  # Whether a new project gets fewer epochs and one worker.
        self.out = ""  # Of the last command.
        self.shown = ""  # All that keepbest printed in the last shell block.

    def take(self, start):
        """A block that the test will run itself."""
        (found,) = (block for block in self.left if block[1].startswith(start))
        self.left.remove(found)
        return found[1]

    def follow(self):
        ways = {"sh": self._sh, "console": self._sh, "python": self._python, "yaml": self._yaml, "text": self._text}
        found, self.left = self.left, []
        for language, block in found:
            assert language in ways, f"Nothing checks this block. Give it a language, or take it in a test:\n{block}"
            for old, new in self.replaced.items():
                block = block.replace(old, new)
            if file := re.match(r"# (\w+\.(?:py|yaml))\n", block):
                Path(file[1]).write_text(block)
            ways[language](block)

    def _python(self, block):
        assert not re.match(r"def \w+\((self|cls)\b", block), f"Take this method, and train with it:\n{block}"
        if start := next((start for start in NOT_RUN if block.startswith(start)), None):
            check_python(block, NOT_RUN[start])
        else:
            exec(block, self.names)

    def _yaml(self, block):
        values = parsing.parse(block, "the block")[0]
        if block.startswith("# prefect.yaml"):  # flows/test_shared_servers.py deploys those that can run here.
            assert values.keys() <= {"deployments", "pull"}
            return
        load_config(values) if values.keys() & {"experiment", "extends"} else load_config("config.yaml", values)

    def _text(self, block):
        for line in block.splitlines():
            assert without_numbers(line) in without_numbers(self.shown), f"{line}\nis not in:\n{self.shown}"

    def _sh(self, block):
        self.shown = ""
        for line in commands_in(block):
            program, *words = shlex.split(line)
            if line.startswith(tuple(NOT_RUN)):
                check_command(program, words)
            elif program == "keepbest":
                assert words[0] not in SERVERS, f"This starts a server, so name it in NOT_RUN: {line}"
                words += [extra for word in words for extra in self.shorter.get(word, ())]
                words += ["--inline"] if words[0] in JOBS and not {"--inline", "--help"} & set(words) else []
                if re.search(rf"{re.escape(line)} +# Press Ctrl-C", block):
                    outcome, status = interrupted(words), 1
                else:
                    said = re.search(rf"{re.escape(line)} +# Status (\d)", block)
                    outcome, status = cli(*words), int(said[1]) if said else 0
                assert outcome.status == status, f"{line}\n{outcome.out}{outcome.err}"
                self.out = outcome.out
                self.shown += outcome.err + outcome.out
            elif program == "cd":
                os.chdir(*words)
                if self.shortens_project:
                    config = Path("config.yaml").read_text().replace("epochs: 20", "epochs: 4")
                    Path("config.yaml").write_text(config.replace("workers: 2", "workers: 1\ncpus_per_worker: 1"))
            elif program == "jq":
                found = json.loads(self.out)
                for key in words[-1].split(".")[1:]:
                    found = found[key]
                self.out = found
            else:
                assert program in ("cp", "find", "python"), f"Nothing runs this, so name it in NOT_RUN: {line}"
                self.out = shell(line)


def check_python(block, test):
    """The other test reads the block from its page, or holds the same calls."""
    source = (REPOSITORY / "tests" / test).read_text()
    if not any(block == blocks(*found)[0] for found in re.findall(r'blocks\("(.*?)", "(.*?)"\)\[0\]', source)):
        statements = (node for node in ast.parse(block).body if not isinstance(node, ast.Import))
        assert all(ast.get_source_segment(block, node) in source for node in statements), f"{test} lacks:\n{block}"


def check_command(program, words):
    """As far as that can be done without running it."""
    manifest = (REPOSITORY / "deploy/kuberay.yaml").read_text()
    match program, words:
        case ("keepbest", _):
            arguments = app.parse_args(words, exit_on_error=False, print_error=False)[1].arguments
            overrides = parse_overrides(arguments.get("overrides", ()))
            if "ref" in arguments:
                parse_reference(arguments["ref"])
                Evaluating(**overrides)
            elif config := arguments.get("config"):
                load_config(config if Path(config).exists() else REPOSITORY / config, overrides)
        case ("python", _):
            check_command("keepbest", words[words.index("keepbest") + 1 :])
        case ("prefect", ["deployment", "run", name, *options]):
            given = dict(option.split("=", 1) for option in options if "=" in option)
            if given:
                load_config(given.get("config", "config.yaml"), json.loads(given.get("overrides", "{}")))
            assert name in deployments()
        case ("mlflow", _):
            assert shlex.join([program, *words]) in serving_lines("digits", "champion")
        case ("eval", ["$(keepbest env)"]):
            check_command("keepbest", ["env"])
        case ("tensorboard", ["--logdir", _]):
            assert (BIN / program).exists()
        case ("export", _):
            source = "".join(file.read_text() for file in REPOSITORY.glob("keepbest/**/*.py"))
            assert all(word.partition("=")[0] in source for word in words), words
        case ("pip", ["install", wanted]):
            extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\[(\w+)\]", wanted)) <= set(extras)
        case ("make", [target, *_]):
            assert f"\n{target}:" in (REPOSITORY / "Makefile").read_text()
        case (".venv/bin/pytest", _):
            shell(shlex.join(["pytest", "--collect-only", *words]), REPOSITORY)
        case ("docker", ["build", *_, folder]):
            assert (REPOSITORY / folder / "Dockerfile").exists()
        case ("kubectl", ["create", "secret", "generic", name, _]):
            assert f"name: {name}" in manifest
        case ("kubectl", ["apply", "--filename", file]):
            assert (REPOSITORY / file).exists()
        case ("kubectl", ["port-forward", service, *_]):
            assert f"name: {service.removeprefix('service/').removesuffix('-head-svc')}\n" in manifest
        case _:
            assert (program, words) == ("git", ["apply"]), f"Nothing checks {program} {words}"


def deployments():
    listed = parsing.parse((REPOSITORY / "keepbest/cli/project.yaml").read_text(), "prefect.yaml")[0]["deployments"]
    return {f"{one['entrypoint'].rpartition(':')[2]}/my-project" for one in listed}


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    """The folder and the store that the glossary's commands leave, and in which the other pages go on."""
    folder = tmp_path_factory.mktemp("docs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("KEEPBEST_HOME", str(folder / "home"))
        Reader("concepts").follow()
    return folder


@pytest.fixture
def page(request, tour, tmp_path, home, monkeypatch):
    shutil.copytree(tour / "home", home)
    monkeypatch.chdir(shutil.copytree(tour / "tour", tmp_path / "tour"))
    yield (reader := Reader(request.param))
    assert not reader.left, "The test has not followed the page to its end."


FOLLOWED = set()


def on_page(name):
    FOLLOWED.add(name)
    return pytest.mark.parametrize("page", [pytest.param(name, marks=pytest.mark.slow)], indirect=True)


def readme_without_a_checkout():
    with_checkout, *others = blocks("README.md", "sh")
    assert commands_in(with_checkout) == ["make demo", "make test"]
    return commands_in("".join(others))


@on_page("README")
def test_the_readme_needs_nothing_but_the_installed_package(page, tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_HOME", str(tmp_path / "new"))
    assert {line.split()[0] for line in readme_without_a_checkout()} == {"keepbest", "cd"}
    page.follow()
    assert "quick" in page.out and "full" in page.out and page.names["weights"]["3.weight"].shape == (10, 128)
    assert len(keepbest.runs("digits")) == 3


@pytest.mark.slow
def test_the_full_pipeline_of_the_readme(tmp_path):
    shown = shell("\n".join(line for line in readme_without_a_checkout() if "--inline" not in line), tmp_path)
    assert "test_accuracy" in shown and "is now digits@champion" in shown


@on_page("tutorial")
def test_the_tutorial_ends_with_the_champion_that_it_promises(page, tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_HOME", str(tmp_path / "new"))
    page.shortens_project = False
    page.follow()

    (quoted,) = (parsing.parse(block, "the block")[0] for block in blocks("docs/tutorial.md", "yaml"))
    assert quoted.items() <= parsing.parse(Path("config.yaml").read_text(), "config.yaml")[0].items()
    listed = parsing.parse(Path("prefect.yaml").read_text(), "prefect.yaml")[0]["deployments"]
    active = [
        (one["entrypoint"].rpartition(":")[2], f"{int(schedule['cron'].split()[1]):02}")
        for one in listed
        for schedule in one.get("schedules", ())
        if schedule.get("active", True)
    ]
    assert re.findall(r"`(\w+)/my-project` \| (\d\d):00 UTC", PAGES["tutorial"].read_text()) == active

    small, wide, night = keepbest.runs("digits")
    assert (small.status, small.step) == ("finished", 4600) and 460 < small.best.step < small.step
    assert keepbest.resolve("digits@champion") == keepbest.resolve("digits@best") == wide.best
    assert night.as_of and night.best.metrics == wide.best.metrics
    decisions = cli("ls", "digits@champion", "--json").json
    assert [(one["candidate"], one["action"]) for one in decisions] == [
        (f"{run.name}@step={run.best.step}", action)
        for run, action in ((small, "promote"), (wide, "promote"), (night, "reject"))
    ]

    unstopped = keepbest.train("config.yaml", {"run": "unstopped", "params.hidden": 8, "epochs": 200})
    weights = keepbest.resolve(unstopped["latest"]["uri"]).state_dict()
    torch.testing.assert_close(small.latest.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.slow
def test_the_page_on_concepts(tour):
    store = tour / "home/store"
    assert keepbest.resolve("digits/first@step=92", store) == keepbest.resolve("digits/first@latest", store)
    assert keepbest.resolve("digits@champion", store).run == "first"
    assert [(run.name, run.step) for run in keepbest.runs("digits", store)] == [("first", 92), ("second", 23)]


@on_page("running")
def test_the_page_on_running_here(page):
    page.follow()
    assert page.names["scores"]["checkpoint"]["run"] == "rate-0.01"


@on_page("watching")
def test_the_page_on_seeing_inside_a_run(page, monkeypatch):
    shown = Progress(200, 300, "step", {"train_loss": 2.134, "val_loss": 2.197}, rate=12.3)
    assert page.take("step 200") == f"{shown}\n"
    monkeypatch.syspath_prepend(".")
    monkeypatch.setitem(sys.modules, "recipe", None)  # So that it is forgotten after the test.
    del sys.modules["recipe"]
    page.follow()
    files = Path(keepbest.runs("digits/watched")[0].uri).glob("media/*")
    logged = sorted((int(file.name.split("-")[1].removeprefix("s")), file.suffix) for file in files)
    assert logged == [(validated, kind) for validated in (46, 92) for kind in (".json", ".png", ".txt")]
    assert Path("system.png").exists()


@on_page("loading")
def test_the_page_on_loading(page):
    page.follow()
    assert page.names["net"][3].weight.equal(page.names["weights"]["3.weight"]) and "test_accuracy" in page.out


@on_page("continuing")
def test_the_page_on_going_on(page):
    shell("git init && git add . && git -c user.name=test -c user.email=test@example.invalid commit -m all")
    Path("recipe.py").write_text(Path("recipe.py").read_text() + "# Not committed.\n")
    page.follow()
    assert keepbest.resolve("digits/slower@latest").state_dict("optimizer")["param_groups"][0]["lr"] <= 1e-5
    assert "+# Not committed." in page.out


@on_page("upkeep")
def test_the_page_on_upkeep(page):
    page.follow()
    assert keepbest.resolve("digits", "archive") == keepbest.resolve("digits/first")


@on_page("operating")
def test_the_page_on_operating(page):
    page.take("# save_secrets.py")  # flows/test_shared_servers.py runs it against a server.
    page.follow()
    assert Path("prefect.yaml").read_text().startswith("# prefect.yaml")


@on_page("sweeps")
def test_the_page_on_sweeps(page):
    written = load_config("config.yaml").config.sweep
    Path("config.yaml").write_text(Path("config.yaml").read_text().partition("sweep:")[0] + page.take("sweep:"))
    assert load_config("config.yaml", {"sweep.prune": None}).config.sweep == written
    page.follow()
    assert len(keepbest.runs("digits/lr-*")) == 12 and keepbest.resolve("digits/soup").metrics["val_accuracy"] > 0.9


@on_page("evaluation")
def test_the_page_on_evaluation(page):
    page.follow()
    assert "test_accuracy" in page.out


@on_page("promotion")
def test_the_page_on_promotion(page):
    Path("config.yaml").write_text(Path("config.yaml").read_text().partition("promote:")[0] + page.take("promote:"))
    page.follow()
    assert [one["candidate"] for one in cli("ls", "digits@champion", "--json").json] == [
        "first@step=92",
        "second@step=23",
    ]


@on_page("serving")
def test_the_page_on_serving(page, monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"pixels": np.zeros((5, 64)).tolist()}), "rows")
    page.replaced = {"s3://bucket/": ""}
    page.follow()
    assert [pq.read_table(folder).num_rows for folder in ("predictions", "today")] == [359, 5]

    monkeypatch.setenv("KEEPBEST_HOME", "/home/someone/.keepbest")
    served = "\n".join(serving_lines("digits", "champion")).replace("/home/someone", "$HOME")
    assert f"{served}\n" in blocks("docs/serving.md", "sh")


@on_page("nights")
def test_the_page_on_nights(page):
    page.follow()
    decisions = cli("ls", "daily@champion", "--json").json
    assert [(one["candidate"][12:16], one["action"]) for one in decisions] == [
        ("3-06", "promote"),
        ("3-08", "promote"),
        ("3-10", "reject"),
        ("3-12", "promote"),
    ]
    assert decisions[2]["champion"]["missed_floors"] == ["test_accuracy"]
    assert [run.name[-2:] for run in keepbest.runs("daily")] == ["06", "08", "12"]


@on_page("storage")
@pytest.mark.on("s3")
def test_the_page_on_storage(page, bucket):
    page.replaced = {"s3://bucket/prefix": bucket}
    page.follow()
    assert keepbest.resolve("digits", bucket).step == 46


@on_page("format")
def test_the_page_on_the_format_has_a_place_for_every_file(page):
    places, folders = [], []
    for line in page.take("<storage>").splitlines():
        folders[(len(line) - len(line.lstrip())) // 2 :] = [line.strip()]
        folder, _, names = "".join(folders).rpartition("/")
        for name in filter(None, names.split(", ")):
            varying = r"<[\w ]+>|(?<=-x)\w{7}|\d+"
            places.append("[^/]+".join(map(re.escape, re.split(varying, f"{folder}/{name}"))))
    page.follow()
    assert len(files := page.out.split()) > 15
    assert [file for file in files if not re.fullmatch("|".join(places), file)] == []


@on_page("data")
def test_the_page_on_data(page, project):
    lines, budget = (re.sub(r"(?m)^", "    ", page.take(f"def {name}")) for name in ("dataset", "sample_order"))
    failing = project.add("""
    def dataset(self, split): return Files() if split == "train" else super().dataset(split)
class Files:
    def __len__(self): return 6000
    def __getitem__(self, index):
        if index == 4711: raise OSError("image file is truncated")
        return {"x": torch.ones(8), "y": 0, "index": index, "name": ""}
""")
    with pytest.raises(keepbest.KeepbestError) as failure:
        project.train(run="failing", recipe=failing, batch_size=600)
    assert str(failure.value).splitlines()[-2:] == page.take('  File "recipe.py"').splitlines()[-2:]
    assert overlap_in_words(Overlap(examples=3, of=10, training=20)) in page.take("  overlap")
    page.follow()
    for split in ("train", "val"):
        rows = ({"x": [index / 9] * 8, "y": index % 3, "index": index, "name": ""} for index in range(20))
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    collate = "    def collate(self, rows): return super().collate([r | {'x': torch.tensor(r['x'])} for r in rows])"
    assert project.train(recipe=project.add(f"{lines}\n{collate}")).state.step == 6
    assert project.train(run="b", recipe=project.add(f"{budget}\n    lengths = [200] * 62")).state.step == 8


@on_page("recipes")
def test_the_page_on_recipes(page, project):
    methods = [page.take(f"def {name}") for name in ("fit", "train_step", "after_validation")]
    Path("prompts").mkdir()
    for name in ("prompts/first.txt", "vocab.json"):
        Path(name).write_text("{}")
    Path("classifier.yaml").write_text(page.take("# classifier.yaml") + page.take("include:"))
    page.follow()
    assert "test_accuracy" in page.out and list(Path(keepbest.runs("points")[0].uri).glob("code/*/prompts/first.txt"))
    recipe = Path("classifier.py").read_text() + re.sub(r"(?m)^", "    ", "\n".join(methods))
    (project.folder / "page.py").write_text(recipe)
    project.train(recipe="page.py:Classifier", epochs=4, workers=2, batch_size=16, params__lr=0.05)
    assert project.evaluate().record.metrics["test_accuracy"] > 0.9


@on_page("migrating")
@pytest.mark.filterwarnings("ignore")
def test_the_page_on_moving_over(page):
    x, y = frameworks.points()
    page.names = {
        "trainer": frameworks.hugging_face_trainer(Path.cwd(), []),
        "module": frameworks.lightning_module(),
        "loader": torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 4),
        "net": frameworks.keras_model(),
        "x": x,
        "y": y,
    }
    Path("old").mkdir()
    torch.save({"model": (old := torch.nn.Linear(4, 1)).state_dict(), "step": 7, "val_loss": 1.0}, "old/model.pt")

    page.follow()
    steps = {run.name: run.best.step and run.step for run in keepbest.runs("mine")}
    assert steps == {"old": 7, "plain": 200, "trainer": 12, "lightning": 20, "keras": 4, "stages": 15}
    assert keepbest.resolve("script@champion").epoch == 3
    assert page.names["model"].weight.equal(old.weight)


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_the_training_function_runs_in_the_flow_and_survives_a_lost_worker(tmp_path, home, project):
    (source,) = (block for block in blocks("docs/migrating.md", "python") if block.startswith("# own.py"))
    die_once = f"""
            if step == 25 and not os.path.exists({str(tmp_path / "died")!r}):
                open({str(tmp_path / "died")!r}, "w").close()
                os._exit(1)
            optimizer.zero_grad()"""
    (tmp_path / "own.py").write_text("import os\n" + source.replace("\n            optimizer.zero_grad()", die_once))
    (tmp_path / "own.yaml").write_text(*(one for one in blocks("docs/migrating.md", "yaml") if "# own.yaml" in one))

    outcome = command("train", "own.yaml", "device=cpu", "--json", cwd=tmp_path)
    best = outcome.json["best"]
    assert best["step"] == 40 and "retry 1 of 2" in outcome.err
    assert artifact_rows(home, "mine--flow-best")[0]["uri"] == best["uri"]
    assert [run.info.status for run in mlflow_runs(mlflow_client(home), "mine")] == ["FINISHED"]
    assert project.evaluate(best["uri"]).record.metrics["test_loss"] == pytest.approx(
        best["metrics"]["val_loss"], rel=1e-4
    )


@on_page("examples")
@pytest.mark.filterwarnings("ignore")
def test_the_page_of_examples_on_tiny_data(page):
    """test_examples.py shows that these recipes learn."""
    import transformers

    (folder := Path("FOLDER").absolute()).mkdir()
    generator = np.random.default_rng(0)
    for name, count in (("train", 24), ("t10k", 8)):
        (folder / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(generator.bytes(16 + count * 28 * 28)))
        (folder / f"{name}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(range(8)) * (count // 8)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_corpus(folder))
    sizes = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2)
    for part in (transformers.GPT2LMHeadModel(sizes), tokenizer):
        part.save_pretrained(folder / "base")
    Path("diamonds.csv").write_text("carat,price\n" + "".join(f"{size},{3 * size}\n" for size in range(100)))
    Path("book.txt").write_text("All work and no play. " * 50)
    frugal = ["device=cpu", "workers=1", "checkpoint.keep_best=1"]
    page.replaced = {"epochs=2 checkpoint": "checkpoint"}
    page.shorter = {
        "configs/fashion_mnist.yaml": [*frugal, "epochs=1", "batch_size=4", "sweep.trials=2"],
        "configs/characters.yaml": [*frugal, "steps=2", "params.length=8"],
        "configs/gan.yaml": [*frugal, "steps=4"],
        "configs/retrieval.yaml": [*frugal, "epochs=null", "steps=2"],
        "configs/spelling.yaml": [*frugal, "steps=2"],
        "configs/lora.yaml": ["device=cpu", "steps=61", f"params.base={folder / 'base'}", "params.length=8"],
        "configs/diamonds.yaml": [*frugal, "epochs=1", "batch_size=16"],
    }
    page.follow()
    assert len(keepbest.runs("fashion")) == 4 and Path("merged/config.json").exists() and "test_mae" in page.out


@on_page("development")
def test_the_page_on_development(page):
    page.take("command or deployment ->")  # A diagram.
    page.follow()


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(set(PAGES) - FOLLOWED - {"concepts"}), indirect=True)
def test_any_other_page(page):
    page.follow()


def prose(file):
    return FENCED.sub("", file.read_text())


def test_each_page_opens_with_an_example():
    first_screens = {name: file.read_text().splitlines()[:12] for name, file in PAGES.items()}
    without = {name for name, lines in first_screens.items() if not any(line.startswith("```") for line in lines)}
    assert not without


def test_what_is_not_run_is_still_in_the_manual_and_its_test_exists():
    found = [block for file in PAGES.values() for _, block in FENCED.findall(file.read_text())]
    starts = [*found, *(line for block in found for line in commands_in(block)), "make "]
    for start, test in NOT_RUN.items():
        assert any(line.startswith(start) for line in starts), start
        assert test is None or (REPOSITORY / "tests" / test).exists(), test


def test_commands_within_sentences_exist_and_take_their_flags():
    helps = {name: cli(name, "--help").out for name in COMMANDS}
    for file in PAGES.values():
        for span in re.findall(r"`([^`]+)`", prose(file)):
            program, *words = span.split()
            name = words[0] if program == "keepbest" and words else program
            if program == "keepbest" and words:
                assert name in COMMANDS, f"{file.name}: {span}"
            if name in COMMANDS:
                assert all(flag in helps[name] for flag in re.findall(r"--[\w-]+", span)), f"{file.name}: {span}"
            elif program in ("make", "pip") and words:
                check_command(program, [word for word in shlex.split(span)[1:] if "=" not in word] or ["test"])
            elif program == "pytest":
                assert all((REPOSITORY / word).exists() for word in words if "/" in word), f"{file.name}: {span}"


def keys_of(model):
    for name, field in model.model_fields.items():
        yield name
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from keys_of(inner)


def test_every_command_key_deployment_and_page_is_named():
    manual = " ".join(file.read_text() for file in PAGES.values())
    table = PAGES["configs"].read_text().partition("## Commands")[2]
    assert {name for name in COMMANDS if not re.search(rf"`{name}\b", table)} == set()
    assert {key for key in keys_of(Config) if not re.search(rf"[`. {{]{key}[`:=,}}.]", manual)} == set()
    assert {name for name in deployments() if f"`{name}`" not in PAGES["operating"].read_text()} == set()
    assert {name for name in PAGES if f"(docs/{name}.md)" not in PAGES["README"].read_text()} == {"README"}


def test_links_between_the_pages_lead_somewhere():
    for file in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(file)):
            target = file.parent / path if path else file
            assert target.exists(), f"{file.name}: {path}"
            headings = re.findall(r"(?m)^#+ (.*)", prose(target)) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{file.name}: {anchor}"
