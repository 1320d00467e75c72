"""`python -m keepbest.launch.driver`: run one job, and report its result as the last event.

The job is the first line of standard input, and the end of that input stops it. On a cluster, with
`--shipped`, it is a file inside the package, and the lapse of its flow's lease stops it.
"""

import os
import sys
from importlib import resources

from keepbest.jobs.spec import SHIPPED_JOB, AnyJob
from keepbest.launch.control import Control
from keepbest.launch.lease import Lease


def main() -> None:
    control = Control()
    with control.reporting():
        # Imported only now, so that a stop during these seconds is already heard.
        from keepbest.jobs.evaluate import evaluate
        from keepbest.jobs.predict import predict
        from keepbest.jobs.train import check, train

        shipped = "--shipped" in sys.argv
        text = (resources.files("keepbest") / SHIPPED_JOB).read_bytes() if shipped else sys.stdin.buffer.readline()
        job = AnyJob.model_validate_json(text).root
        control.stop_seconds = job.resources.timeouts.stop_seconds
        if not shipped:
            control.stop_when(lambda: os.read(0, 1))
        elif job.lease:
            lease = Lease(job.storage, job.lease, job.grace_seconds)
            lease.check_visible()
            control.stop_when(lease.wait_until_lapsed)
        if job.kind == "train":
            control.exit_with(check(job, control) if job.check_only else train(job, control))
        control.exit_with(evaluate(job, control) if job.kind == "evaluate" else predict(job, control))


if __name__ == "__main__":
    main()
