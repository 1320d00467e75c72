"""`python -m keepbest.driver JOB.json`: run one job, and report its result as the last event.

With `-` for the file, the job is the first line of standard input, and the end of that input stops it.
"""

import os
import sys
from pathlib import Path

from keepbest.driver.control import Control
from keepbest.jobs.spec import AnyJob


def main() -> None:
    control = Control()
    with control.reporting():
        # Imported only now, so that a stop during these seconds is already heard.
        from keepbest.driver.evaluate import evaluate
        from keepbest.driver.predict import predict
        from keepbest.driver.train import check, train

        from_flow = sys.argv[1] == "-"
        job = AnyJob.model_validate_json(
            sys.stdin.buffer.readline() if from_flow else Path(sys.argv[1]).read_bytes()
        ).root
        control.stop_seconds = job.resources.timeouts.stop_seconds
        if from_flow:
            control.stop_when(lambda: os.read(0, 1))
        if job.kind == "train":
            control.exit_with(check(job) if job.check_only else train(job, control))
        control.exit_with(evaluate(job, control) if job.kind == "evaluate" else predict(job, control))


if __name__ == "__main__":
    main()
