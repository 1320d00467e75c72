import logging

from keepbest.cli import terminal
from keepbest.system import logs


def test_the_bar_outlasts_a_librarys_logging_setup_and_keeps_the_last_scores_under_their_step(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "160"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(logs.log, "propagate", True)
    with terminal.messages(with_bar=True):
        logging.shutdown([lambda: logs.log.handlers[-1]])  # As `dictConfig` does, but to this handler alone.
        count = {"total": 90, "unit": "step", "rate": 2}
        logs.progress(count | {"done": 10, "metrics": {"train_loss": 3, "val_loss": 4}, "scored": True})
        logs.progress(count | {"done": 12, "metrics": {"train_[b]loss": 1}})
    shown = capsys.readouterr().err
    assert "step 12/90" in shown and "2 steps/s  0:00:39 left\n  train_[b]loss 1  (step 10: val_loss 4)" in shown
