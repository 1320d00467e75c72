"""A recipe's own collectives, as in plain torch."""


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
