"""The example that trains every night, in a project folder of its own."""

import json
import shutil
from datetime import date, timedelta

from keepbest.examples.drifting_days import rows_of
from tests.support.commands import REPOSITORY, cli


def day(number):
    """Day 1 is the first of March."""
    return date(2026, 3, 1) + timedelta(days=number - 1)


class Nights:
    """Use it from within its folder. Jobs are inline, and give their JSON."""

    def __init__(self, folder):
        self.folder, self.recipe, self.config = folder, folder / "daily.py", folder / "daily.yaml"
        (folder / "days").mkdir(parents=True)
        shutil.copy(REPOSITORY / "examples/daily.py", self.recipe)
        self.config.write_text((REPOSITORY / "configs/daily.yaml").read_text().replace("../examples/", ""))

    def add(self, *numbers, turn=0):
        for number in numbers:
            rows_of(day(number), turn=turn).to_parquet(self.folder / f"days/{day(number)}.parquet")

    def edit(self, old, new):
        text = self.recipe.read_text()
        assert old in text
        self.recipe.write_text(text.replace(old, new))

    def run(self, *words, status=0):
        self.last = done = cli(*words, "--inline", "--json")
        assert done.status == status, done.err
        return json.loads(done.out)

    def train(self, name, number=None, *words, status=0):
        dated = [f"as_of={day(number)}"] if number else []
        return self.run("train", "daily.yaml", f"run={name}", *dated, *words, status=status)

    def night(self, number, *words, status=0):
        return self.run(
            "retrain", "daily.yaml", f"run=n{number:02}", f"as_of={day(number)}T02:00", *words, status=status
        )

    def named(self, selector):
        return cli("resolve", f"daily@{selector}", "--json").json["run"]
