"""A recipe's own collectives, as in plain torch."""

import os

import pytest

from tests.support.ranks import on_ranks


def test_a_barrier_may_stand_wherever_data_is_opened(project):
    recipe = project.add("""
    def dataset(self, split):
        torch.distributed.barrier()
        return super().dataset(split)
""")
    options = {"recipe": recipe, "workers": 2, "timeouts__collective_seconds": 20}
    assert [project.train(epochs=epochs, **options).state.step for epochs in (1, 2)] == [10, 20]
    assert project.evaluate(**options).record.examples == 25


def test_all_ranks_get_rank_0s_score_of_the_whole_split(project):
    recipe = project.add("""
    def metrics(self, split):
        import torchmetrics
        class ByRank(torchmetrics.MaxMetric):
            def compute(self): return torch.tensor(7.0 + torch.distributed.get_rank())
        return {"whole": ByRank()}
    def eval_step(self, batch):
        scores = super().eval_step(batch)
        return scores | {"whole": (scores["loss"],)}
    def after_validation(self, metrics):
        with open(f"{os.path.dirname(__file__)}/seen-{self.run.rank}", "w") as file:
            file.write(str(metrics["val_whole"]))
""")
    project.train(recipe=recipe, workers=2, epochs=1)
    assert [file.read_text() for file in project.folder.glob("seen-*")] == ["7.0", "7.0"]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "is_patient"), [(1, False), (2, True)])
def test_only_gloos_threads_wait_their_turn_on_workers_with_one_core(project, workers, is_patient):
    recipe = project.add("""
    def after_validation(self, metrics):
        import contextlib
        threads = [int(one) for one in os.listdir("/proc/self/task")]
        if self.run.rank == 0:
            with open(f"{os.path.dirname(__file__)}/policies", "w") as file:
                for thread in threads:
                    with contextlib.suppress(OSError):
                        name = open(f"/proc/self/task/{thread}/comm").read().strip()
                        print(os.sched_getscheduler(thread), name, file=file)
""")
    project.train(recipe=recipe, workers=workers, epochs=1, forked=True)
    lines = [line.split(maxsplit=1) for line in (project.folder / "policies").read_text().splitlines()]
    patient = {name for policy, name in lines if int(policy) == os.SCHED_BATCH}
    assert patient == ({"gloo_tcp_loop", "pt_gloo_runloop"} if is_patient else set())
    assert not patient & {name for policy, name in lines if int(policy) != os.SCHED_BATCH}


def _gather_of_many_lengths(context):
    lengths = [0, *range(8160, 8200), 100_000]
    values = [(b"x" * length, b"", None)[context.peers.rank] for length in lengths]
    return lengths, [context.peers.gather(value) for value in values]


def test_values_of_any_length_are_gathered_whole():
    for lengths, found in on_ranks(3, _gather_of_many_lengths):
        assert found == [[b"x" * length, b"", None] for length in lengths]
