"""An export that has to run the recipe, in this process and on the CPU."""

from pathlib import Path

from keepbest.data.splits import Split
from keepbest.errors import InputError
from keepbest.evaluation import canary
from keepbest.evaluation.restore import restoring
from keepbest.integrations.exporter.onnx import require_exporter, write_onnx
from keepbest.integrations.scorers.script import load_scorer, scorer_for
from keepbest.jobs.evaluate import task_of
from keepbest.planning.code import is_own_code
from keepbest.planning.jobs import plan_evaluation
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import uses_ray_data
from keepbest.recipe.tracebacks import users_code
from keepbest.store.names import validation_splits
from keepbest.store.runs import StoredCheckpoint


def export_onnx(checkpoint: StoredCheckpoint, folder: Path, item: str | None) -> None:
    """It is traced and checked on validation examples, so that the test data stays unseen."""
    require_exporter()
    job = plan_evaluation(checkpoint, None, {"split": validation_splits(checkpoint.start.config)[0], "recipe": None})
    code, context = UsersCode(job.bundle), WorkerContext()
    with code.entered(), users_code("The export"):
        if uses_ray_data(recipe_type := load_scorer(code, ["dataset"])):
            raise InputError("--format onnx takes its examples from dataset(split), and this recipe has Ray Data.")
        task = task_of(job, recipe_type)
        with restoring(scorer_for(code, task), task, checkpoint, context) as recipe:
            split = Split(recipe, task.split, context, 8, slices=task.unscored)
        if is_own_code(checkpoint, job.bundle) and not task.accepts_state:
            canary.check(checkpoint, split)
        write_onnx(split, item, folder / "model.onnx")
