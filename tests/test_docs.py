"""The code in the README and in docs/ is run as it stands."""

import json
import os
import re
import shlex
import subprocess

import pytest
import torch

import keepbest
from keepbest.config.loading import load_config
from tests.support import frameworks
from tests.support.commands import BIN, REPOSITORY, cli, command
from tests.support.views import artifact_rows, mlflow_client, mlflow_runs


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (REPOSITORY / page).read_text())


def shell(script, folder):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.jobs
def test_the_readme_and_the_page_on_loading(tmp_path):
    from_a_clone, own_project = blocks("README.md", "sh")
    assert "keepbest demo" in shell(
        from_a_clone.replace("make ", "make --dry-run ").replace("source ", "echo "), REPOSITORY
    )
    assert "test_accuracy" in shell(own_project, tmp_path)
    for page in ("README.md", "docs/loading.md"):
        names = {}
        exec("\n".join(blocks(page, "python")), names)
        assert names["weights"]["3.weight"].shape == (10, 128)


def test_the_pages_on_concepts_and_on_running_here(tmp_path, monkeypatch):
    assert cli("init", tmp_path / "mine").status == 0
    monkeypatch.chdir(tmp_path / "mine")
    for line in "".join(blocks("docs/concepts.md", "sh")).splitlines():
        assert cli(*shlex.split(line)[1:]).status == 0, line
    assert keepbest.resolve("digits/first@step=92") == keepbest.resolve("digits/first@latest")
    exec(*blocks("docs/running.md", "python"), names := {})
    assert names["scores"]["checkpoint"]["run"] == "lr-0.01"


def test_the_page_on_going_on(tmp_path, monkeypatch):
    assert cli("init", tmp_path / "mine").status == 0
    monkeypatch.chdir(tmp_path / "mine")
    for line in "".join(blocks("docs/continuing.md", "sh")).splitlines():
        assert cli(*shlex.split(line)[1:]).status == 0, line
    assert keepbest.resolve("digits/slower@latest").state_dict("optimizer")["param_groups"][0]["lr"] <= 1e-5


def test_the_page_on_data(project):
    lines, budget = (re.sub(r"(?m)^", "    ", block) for block in blocks("docs/data.md", "python"))
    for split in ("train", "val"):
        rows = ({"x": [index / 9] * 8, "y": index % 3, "index": index, "name": ""} for index in range(20))
        (project.folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    collate = "    def collate(self, rows): return super().collate([r | {'x': torch.tensor(r['x'])} for r in rows])"
    lines = lines.replace("json.loads", "__import__('json').loads").replace('f"{', f'f"{project.folder}/{{')
    assert project.train(recipe=project.add(f"{lines}\n{collate}")).state.step == 6
    assert project.train(run="b", recipe=project.add(f"{budget}\n    lengths = [200] * 62")).state.step == 8


def test_the_page_on_recipes(project):
    recipe, *methods = blocks("docs/recipes.md", "python")
    (project.folder / "page.py").write_text(recipe + re.sub(r"(?m)^", "    ", "\n".join(methods)))
    project.train(recipe="page.py:Classifier", epochs=4, workers=2, batch_size=16, params__lr=0.05)
    assert project.evaluate().record.metrics["test_accuracy"] > 0.9


def test_the_configs_in_the_docs_are_valid(tmp_path):
    (tmp_path / "config.yaml").write_text(
        blocks("docs/configs.md", "yaml")[0] + blocks("docs/evaluation.md", "yaml")[0]
    )
    assert load_config(tmp_path / "config.yaml").config.promote.floors["test_bias"].at_most == 0.1


@pytest.mark.filterwarnings("ignore")
def test_the_page_on_moving_over(tmp_path, monkeypatch):
    import lightning

    monkeypatch.chdir(tmp_path)
    model, (x, y) = torch.nn.Linear(4, 1), frameworks.points()
    names = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "train_one_step": float,
        "validate": float,
    }
    names |= {"trainer": frameworks.hugging_face_trainer(tmp_path, []), "net": frameworks.keras_model(), "x": x, "y": y}
    names |= {"lightning": lightning, "module": frameworks.lightning_module()}
    names["loader"] = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 4)
    (tmp_path / "old").mkdir()
    torch.save({"model": (old := torch.nn.Linear(4, 1)).state_dict(), "step": 7, "val_loss": 1.0}, "old/model.pt")

    shell(*blocks("docs/migrating.md", "sh"), tmp_path)
    for block in blocks("docs/migrating.md", "python"):
        exec(block, names)
    steps = {run.name: run.best.step and run.step for run in keepbest.runs("mine")}
    assert steps == {"old": 7, "plain": 200, "trainer": 12, "lightning": 20, "keras": 4} and model.weight.equal(
        old.weight
    )


@pytest.mark.jobs
def test_the_training_function_runs_in_the_flow_and_survives_a_lost_worker(tmp_path, home, project):
    (source,) = (block for block in blocks("docs/migrating.md", "python") if block.startswith("# own.py"))
    die_once = f"""
            if step == 25 and not os.path.exists({str(tmp_path / "died")!r}):
                open({str(tmp_path / "died")!r}, "w").close()
                os._exit(1)
            optimizer.zero_grad()"""
    (tmp_path / "own.py").write_text("import os\n" + source.replace("\n            optimizer.zero_grad()", die_once))
    (tmp_path / "own.yaml").write_text(*blocks("docs/migrating.md", "yaml"))

    outcome = command("train", "own.yaml", "device=cpu", "--json", cwd=tmp_path)
    best = outcome.json["best"]
    assert best["step"] == 40 and "retry 1 of 2" in outcome.err
    assert artifact_rows(home, "mine--flow-best")[0]["uri"] == best["uri"]
    assert [run.info.status for run in mlflow_runs(mlflow_client(home), "mine")] == ["FINISHED"]
    assert project.evaluate(best["uri"]).record.metrics["test_loss"] == pytest.approx(
        best["metrics"]["val_loss"], rel=1e-4
    )


def test_links_between_the_pages_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                f"{page.name}: {anchor}"
            )
