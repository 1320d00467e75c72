"""`python -m keepbest.driver JOB.json`: run one job, and report its result as the last event."""

import os
import sys
from pathlib import Path

from keepbest.driver.control import Control
from keepbest.jobs.spec import AnyJob


def main() -> None:
    job = AnyJob.model_validate_json(Path(sys.argv[1]).read_bytes()).root
    control = Control(job.resources.timeouts.stop_seconds)
    if "--watch-stdin" in sys.argv:
        control.stop_when(lambda: os.read(0, 1))
    with control.reporting():
        # Imported only now, so that a stop during these seconds is already heard.
        if job.kind == "train":
            from keepbest.driver.train import train

            control.exit_with(train(job, control))
        else:
            from keepbest.driver.evaluate import evaluate

            control.exit_with(evaluate(job, control))


if __name__ == "__main__":
    main()
