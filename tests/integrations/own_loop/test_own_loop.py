import pytest
import torch
from torch import nn

import keepbest
from keepbest.errors import InputError
from tests.support.projects import same_weights
from tests.support.ranks import on_ranks
from tests.support.stores import flip_a_bit, tensor_file


def loop(storage, name, steps, savers=(0,), wrap=lambda model: model, rank=0, **options):
    torch.manual_seed(0)
    model = wrap(nn.Linear(4, 3))
    optimizer = torch.optim.Adam(model.parameters())
    with keepbest.open_run(f"toy/{name}", storage=storage, metric="val_loss", mode="min", **options) as run:
        for step in range(run.restore(model=model, optimizer=optimizer) + 1, steps + 1):
            loss = model(torch.full((2, 4), step / 10)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(step, {"loss": loss})
            if step % 2 == 0 and rank in savers:
                run.save(step, {"val_loss": loss}, model=model, optimizer=optimizer)


def weights(storage, name):
    return keepbest.resolve(f"toy/{name}@latest", storage).state_dict()


def test_a_plain_loop_saves_resumes_and_falls_back_from_damage(storage):
    loop(storage, "first", 5)
    flip_a_bit(tensor_file(keepbest.resolve("toy/first@latest", storage)._stored))
    loop(storage, "first", 8)
    loop(storage, "unbroken", 8)

    first, _ = keepbest.runs("toy", storage)
    assert same_weights(weights(storage, "first"), weights(storage, "unbroken"))
    assert (first.status, list(first.history["train_loss"])) == ("finished", list(range(1, 9)))


def test_mistakes_are_refused_and_the_run_shows_them(tmp_path):
    loop(tmp_path, "first", 4, params={"lr": 1})
    with pytest.raises(InputError, match=r"params\.lr: 1 then, 2 now"):
        loop(tmp_path, "first", 4, params={"lr": 2})
    for step, scores, message in [
        (2, {}, r"Call run\.restore"),
        (6, {"loss": 1}, 'metric is "val_loss"'),
        (6.5, {}, "whole number"),
    ]:
        options = {"storage": tmp_path, "metric": "val_loss", "mode": "min", "params": {"lr": 1}}
        with pytest.raises(InputError, match=message), keepbest.open_run("toy/first", **options) as run:
            run.save(step, scores, model=nn.Linear(1, 1))
    (info,) = keepbest.runs("toy", tmp_path)
    assert (info.status, info.step) == ("failed", 4)


def on_a_rank(context, storage, name, steps, savers, sharded):
    from torch.distributed.fsdp import fully_shard

    loop(
        storage,
        name,
        steps,
        savers,
        fully_shard if sharded else nn.parallel.DistributedDataParallel,
        context.peers.rank,
    )


@pytest.mark.parametrize(("savers", "sharded"), [((0, 1), False), ((0,), False), ((0, 1), True)])
def test_saving_from_every_rank_or_from_rank_0_works(tmp_path, savers, sharded):
    for steps in (2, 6):
        on_ranks(2, on_a_rank, tmp_path, "first", steps, savers, sharded)
    loop(tmp_path, "alone", 6)
    torch.testing.assert_close(weights(tmp_path, "first"), weights(tmp_path, "alone"))


def test_saving_from_another_rank_alone_is_a_clear_error(tmp_path):
    with pytest.raises(InputError, match="Rank 1 saved step 2, but rank 0"):
        on_ranks(2, on_a_rank, tmp_path, "first", 2, (1,), False)


def test_saving_shards_from_one_rank_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_RANK_WAIT_SECONDS", "3")
    with pytest.raises(InputError, match="every rank must call save; only 1 of 2"):
        on_ranks(2, on_a_rank, tmp_path, "first", 2, (0,), True)


def test_a_last_save_without_scores_does_not_take_away_the_best(tmp_path, said):
    with keepbest.open_run("toy/first", storage=tmp_path, metric="val_loss", mode="min") as run:
        run.save(5, {"val_loss": 0.1}, model=(model := nn.Linear(1, 1)))
        run.save(5, model=model)
    assert keepbest.resolve("toy@best", tmp_path).step == 5 and "already saved with its scores" in said()
