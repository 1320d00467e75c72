import pytest

import keepbest
from keepbest.errors import InputError
from keepbest.store.aliases import ROLLBACK_DEPTH, Alias, AliasMovedError, Verdict
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from tests.support.commands import cli
from tests.support.stores import Writer, record, steps

YES, NO = Verdict(promoted=True, reason="Better."), Verdict(promoted=False, reason="Worse.")


def test_an_alias_keeps_its_checkpoint_has_a_history_and_rolls_back(storage):
    writer, alias = Writer(storage, keep_best=1, keep_last=1), Alias(Location(storage), "toy", "champion")
    for loss, verdict in [(0.9, YES), (0.8, YES), (0.7, NO)]:
        record(alias, writer.save(loss), verdict)
    assert steps(writer.save(0.1).run) == [1, 2, 4]
    assert keepbest.resolve("toy@champion", storage).state_dict()["bias"].item() == 2

    alias.roll_back()
    assert keepbest.resolve("toy@champion", storage).step == 1 and steps(writer.save(0.05).run) == [1, 5]
    history = cli("ls", "toy@champion", "--storage", storage, "--json").json
    assert [(found["action"], found["candidate"], found["reason"]) for found in history] == [
        ("promote", "first@step=1", "Better."),
        ("promote", "first@step=2", "Better."),
        ("reject", "first@step=3", "Worse."),
        ("rollback", "first@step=1", "Rolled back from first@step=2."),
    ]
    with pytest.raises(InputError, match="no earlier holder"):
        alias.roll_back()
    with pytest.raises(InputError, match=r'no alias "champoin". Did you mean "champion"'):
        keepbest.resolve("toy@champoin", storage)
    writer.claim.finish("finished")


def test_a_verdict_against_a_former_champion_is_not_recorded_and_leaves_no_pin(storage):
    writer, alias = Writer(storage), Alias(Location(storage), "toy", "champion")
    winner, loser, seen = writer.save(0.5), writer.save(0.4), alias.state()
    record(alias, winner, YES, seen=seen)
    for verdict in (YES, NO):
        with pytest.raises(AliasMovedError):
            record(alias, loser, verdict, seen=seen)
    assert [pin.checkpoint for pin in writer.claim.finish("finished").state.pins] == [winner.saved.id]


def test_only_the_last_few_holders_stay_pinned(tmp_path):
    writer, alias = Writer(tmp_path), Alias(Location(str(tmp_path)), "toy", "champion")
    for _ in range(ROLLBACK_DEPTH + 4):
        record(alias, writer.save(0.5), YES)
    assert len(read_run(writer.folder).state.pins) == ROLLBACK_DEPTH + 1


@pytest.mark.parametrize("name", ["best", "Latest", "v2", "../up", "a b"])
def test_reserved_and_unusable_alias_names_are_refused(name):
    with pytest.raises(InputError, match="cannot name an alias"):
        Alias(Location("/store"), "toy", name)
