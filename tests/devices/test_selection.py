"""Some of every kind of test, on the stand-in accelerator. It changes a process for good, so they get their own."""

import pytest

from tests.support.commands import REPOSITORY, command

SELECTION = [
    "devices/test_on_standin.py",
    "training/test_resume.py",
    "training/test_changing_models.py",
    "training/test_large_models.py",
    "checkpoint/test_round_trips.py",
    "state/test_items.py",
    "state/test_stored_state.py",
    "evaluation/test_scoring.py",
    "evaluation/test_prediction.py",
    "jobs/test_averages.py",
    "integrations/test_callbacks.py",
    "integrations/test_callback_resumes.py",
    "test_pyfunc.py",
]


@pytest.mark.slow
@pytest.mark.host_only("It starts the stand-in's tests itself.")
def test_training_state_scoring_averaging_callbacks_and_serving_on_the_standin(tmp_path):
    options = ["--standin", "-m", "not slow", "-q", "--tb=short", "--show-capture=no", "--basetemp", tmp_path / "inner"]
    files = [f"tests/{name}" for name in SELECTION]
    outcome = command(*options, "-p", "no:cacheprovider", *files, program="pytest", cwd=REPOSITORY)
    assert outcome.status == 0, outcome.out + outcome.err
    print(outcome.out)
