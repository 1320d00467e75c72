"""Random moments in an inline command's life, scaled by how long its parts last took."""

import random
import time

from benchmarks.chaos.commands import Command
from benchmarks.chaos.workloads import SAVE_EVERY

_SCORING_SECONDS = 0.6  # About as long as a toy model takes to be scored, reported and decided on.


class Aim:
    def __init__(self, dice: random.Random, *, background: bool) -> None:
        self._dice = dice
        self._steps_to_outlast_a_save = SAVE_EVERY + 1 if background else 1
        self._start_up, self._save = 0.3, 0.0

    def at_start_up(self) -> None:
        time.sleep(self._dice.uniform(0, self._start_up))

    def at_training(self, command: Command) -> None:
        """Mostly from a step that ends in a save, until that save has been committed and has pruned."""
        is_in_first_steps, is_timed, share = self._dice.random() < 0.1, self._dice.random() < 0.1, self._dice.random()
        if not command.steps():
            command.wait_for_steps(1)
            self._start_up = time.monotonic() - command.began
        if not is_in_first_steps:
            _wait_for_a_saving_step(command)
        if not is_in_first_steps and (is_timed or not self._save):
            began = time.monotonic()
            command.wait_for_steps(self._steps_to_outlast_a_save)
            self._save = time.monotonic() - began
            _wait_for_a_saving_step(command)
        time.sleep(1.1 * share * self._save)

    def at_judging(self, command: Command) -> None:
        """A night opens the test split to evaluate its run, and then for each side of the comparison."""
        command.wait_for_steps(self._dice.randint(1, 3), "test")
        time.sleep(self._dice.uniform(0, _SCORING_SECONDS))


def _wait_for_a_saving_step(command: Command) -> None:
    """As a rule, a command resumes from one."""
    command.wait_for_steps(-len(command.steps()) % SAVE_EVERY)
