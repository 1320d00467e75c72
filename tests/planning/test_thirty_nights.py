"""A month of the nightly example, with all that happens in one. A flow's notifications are these messages."""

import json

import pytest

import keepbest
from tests.support.commands import cli
from tests.support.nights import day


@pytest.mark.slow
def test_each_morning_is_as_a_person_would_expect(nights):
    nights.add(1, 2, 3, 4, 5)
    best = champion = None
    turn, promotions, scores, healthy_days = 0, [], {}, []
    for number in range(6, 36):  # The night of a day has the files of the days before it.
        name = f"n{number:02}"
        if number == 27:
            turn = 90  # The world changes: yesterday's labels are at a right angle to all that came before.
        if number not in (6, 9):
            nights.add(*([8] if number == 10 else []), number - 1, turn=turn)
        if number == 12:
            nights.edit("        loss = F.cross_entropy(", "        loss = F.cross_entropie(")
        if number == 16:  # Weights from before this edit would score worse than chance under it.
            nights.edit("torch.tensor(x),", "-torch.tensor(x),")

        night = nights.night(number, status=1 if number == 12 else 0)

        if number == 9:
            assert night["skipped"] and night["train"]["run"] == "n08" and night["promote"] is None
        elif number == 12:
            assert "cross_entropie" in night["error"]
            nights.edit("cross_entropie", "cross_entropy")
        else:
            best, decision = name, night["promote"]
            ours, theirs = night["evaluate"]["metrics"], decision["champion"]
            assert decision["message"].startswith(f"daily/{name}@step=")
            assert decision["as_of"] == night["train"]["as_of"] == f"{day(number)}T02:00:00+00:00"
            if champion:
                assert theirs["holder"].startswith(f"{champion}@")
                gain = theirs["metrics"]["test_loss"] - ours["test_loss"]
                is_fit = ours["test_accuracy"] >= 0.8
                assert not decision["promoted"] or (gain > 0 and is_fit), decision["message"]
                assert decision["promoted"] or gain < 0.08 or not is_fit, decision["message"]
                scores[number] = theirs["metrics"]["test_accuracy"]
            if number == 16:
                assert scores[16] > 0.8, "The champion was scored with the edited code."
            if number == 27:
                assert not decision["promoted"] and theirs["missed_floors"] == ["test_accuracy"]
                assert "below the floor of 0.8. The champion stays, though it misses a floor" in decision["message"]
            assert ("is now daily@champion" in decision["message"]) == decision["promoted"]
            if decision["promoted"]:
                promotions.append(champion := name)

        if number == 14:  # One step on one day, by hand, which is then offered for promotion under a rule of its own.
            nights.train("smoke", None, "epochs=1", "batch_size=1000", "params.lr=1e-6", "promote.mode=max")
            assert not nights.run("promote", "daily/smoke@best")["promoted"]
        if number == 19:
            made = nights.run("backfill", "daily.yaml", "--from", day(4), "--to", day(6))["runs"]
            assert [run["run"] for run in made] == ["backfill-2026-03-04", "backfill-2026-03-05"]
            late = nights.run("promote", "daily/backfill-2026-03-05@best")
            assert not late["promoted"] and late["as_of"] >= f"{day(int(champion[1:]))}"
        if number == 22:
            promotions.pop()
            assert "Rolled back from" in nights.run("promote", "daily", "--rollback")["message"]
            champion = promotions[-1]
        if number % 7 == 0:
            assert cli("gc", "daily", "--keep-runs", 2, "--yes").status == 0
            assert len(keepbest.runs("daily")) <= 9  # Two, and the champion with five to roll back to.

        assert (nights.named("best"), nights.named("champion")) == (best, champion), f"night {number}"
        done = cli("monitor", "daily@champion", f"as_of={day(number)}T06:00", "--inline", "--json")
        health = json.loads(done.out)
        assert done.status == (0 if health["metrics"]["test_accuracy"] >= 0.8 else 3)
        assert ("is unhealthy" in health["message"]) == (done.status == 3) != health["healthy"]
        healthy_days += [number] * health["healthy"]

    assert len(promotions) >= 8 and [one["as_of"][:10] for one in health["history"]] == [
        str(day(n)) for n in range(6, 36)
    ]
    assert {*range(6, 22), 33, 34, 35} <= set(healthy_days) and not {27, 28} & set(healthy_days)
