"""A command plans its training job once, and the flow runs that plan."""

import pytest

from keepbest.planning.jobs import handed_over, handing_over, plan_training
from keepbest.planning.spec import SweepJob, TrainJob
from tests.support.commands import command


def test_a_default_name_gives_way_to_the_configs(project):
    def name(**overrides):
        return plan_training(project.config, {"storage": project.storage, **overrides}).named("default").config.run

    assert (name(), name(run=None)) == ("first", "default")


def test_a_plan_is_handed_only_to_a_flow_of_its_kind_and_only_for_one_command(project):
    with handing_over(job := project.plan()):
        assert handed_over(TrainJob) is job and handed_over(SweepJob) is None
    assert handed_over(TrainJob) is None


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_database")
def test_a_config_that_is_spoilt_after_the_commands_check_does_not_reach_the_flow(project):
    recipe = project.folder / project.add(f"    open({str(project.config)!r}, 'w').write('no config')")
    words = [f"recipe={recipe}", "run=null", "epochs=1", "--storage", project.storage, "--json"]
    run = command("train", project.config, *words).json
    assert run["status"] == "finished"
    assert run["run"][-6:] == run["links"]["prefect"][-6:]  # A retry of the flow run finds the same name.
