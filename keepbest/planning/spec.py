"""The frozen description of each kind of job. A job is planned once, and reaches its driver as JSON."""

import json
import os
import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from keepbest.config.origins import Origin
from keepbest.config.schema import Cluster, Config, Scoring
from keepbest.config.sweep import Sweep
from keepbest.config.values import TableFormat
from keepbest.errors import InputError
from keepbest.recipe.source import Bundle
from keepbest.results.wording import CodeUsed
from keepbest.store.documents import Record
from keepbest.store.location import Location
from keepbest.store.records import FlowRun, Link, Trial
from keepbest.store.runs import run_folder

SHIPPED_JOB = "job.json"

# What a cluster needs in order to find the same store. Credentials are never sent: its nodes have their own.
_SHARED_SETTINGS = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
    *("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ENDPOINT"),
    *("KEEPBEST_LEASE_SECONDS", "KEEPBEST_STORE_RETRY_SECONDS"),
)


class _Sent(Record):
    def model_dump_json(self, **options: Any) -> str:
        """A config's text has been checked, which leaves the names of files and folders."""
        try:
            return super().model_dump_json(**options)
        except ValueError as error:
            if not (found := re.search(r'"([^"\ud800-\udfff]*+[\ud800-\udfff][^"]*)', _as_text(self))):
                raise
            raise InputError(f"{found[1][-300:]!a} is not UTF-8, so a job cannot record it. Rename it.") from error


def _as_text(record: Record) -> str:
    return json.dumps(record.model_dump(), ensure_ascii=False, default=repr)


class _Job(_Sent):
    origins: dict[str, Origin] = {}
    flow_run: FlowRun | None = None
    user: str | None = None
    cluster: Cluster | None = None
    lease: str | None = None  # Set by a flow that submits the job to a cluster.

    @property
    def grace_seconds(self) -> float:
        return (self.cluster or Cluster(address="any")).grace_seconds

    @property
    def is_submitted(self) -> bool:
        """Whether it goes through the Ray Jobs API. With any other address, the driver runs beside the flow."""
        return (self.ray_address or "").startswith(("http://", "https://"))

    @property
    def runtime_env(self) -> dict[str, Any]:
        own = self.cluster.runtime_env if self.cluster else {}
        shared = {name: value for name in _SHARED_SETTINGS if (value := os.environ.get(name)) and "@" not in value}
        return own | {"env_vars": shared | {name: str(value) for name, value in (own.get("env_vars") or {}).items()}}

    @property
    def ray_address(self) -> str | None:
        """The user's own cluster, or None for an embedded Ray."""
        address = self.cluster.address if self.cluster else os.environ.get("RAY_ADDRESS")
        if address and ("@" in address or address.startswith("ray://")):
            raise InputError(
                "A Ray address may not hold a password, or be Ray Client's ray://. Give the dashboard's, such as "
                "http://head:8265, in cluster.address or RAY_ADDRESS; and a token in RAY_AUTH_TOKEN."
            )
        return None if address in (None, "", "local") else address


class _ConfigJob(_Job):
    bundle: Bundle
    config: Config  # With its storage filled in.
    config_file: str | None = None  # An absolute path, or None for a config that was given as a mapping.
    project: str | None = None  # The folder that the job was started in, or else that of its config.
    is_now: bool = True  # The config's date, if it has one, is only the present, so a run that exists keeps its own.
    git: dict[str, Any] | None = None
    rehearse_in: str | None = None  # A temporary store, for `keepbest check`.

    def to_bytes(self) -> bytes:
        # The driver records the config, and must still know which of its keys were given.
        return json.dumps(json.loads(super().to_bytes()) | {"config": self.config.as_given()}).encode()

    @property
    def resources(self) -> Config:
        return self.config

    @property
    def storage(self) -> Location:
        return Location(str(self.rehearse_in or self.config.storage))


class TrainJob(_ConfigJob):
    kind: Literal["train"] = "train"
    trial: Trial | None = None
    pause_at: int | None = None  # It stops at its first validation from this step on.
    only_asks_if_unchanged: bool = False  # For `skip_unchanged`: it trains nothing, and names the run that it repeats.

    @property
    def validating(self) -> Scoring | None:
        """The workers of its detached validation. A trial has none, since its sweep has other work for them."""
        config = self.config
        if not (config.validation and config.validation.detached) or self.trial or self.rehearse_in:
            return None
        asked = config.evaluate or Scoring()
        # By default a worker has all the cores of a machine, which training is using.
        return asked.model_copy(update={"cpus_per_worker": asked.cpus_per_worker or 1 + asked.loader_workers})

    @property
    def folder(self) -> Location:
        assert self.config.run, "The job has not been named."
        return run_folder(self.storage, self.config.experiment, self.config.run)

    def named(self, default: str) -> "TrainJob":
        """The caller supplies the default, since a flow's must stay the same across the flow run's retries."""
        return self.but(config=self.config.model_copy(update={"run": self.config.run or default}))


class SweepJob(_ConfigJob):
    kind: Literal["sweep"] = "sweep"

    @property
    def design(self) -> Sweep:
        assert self.config.sweep is not None
        return self.config.sweep

    @property
    def runs(self) -> Location:
        return self.storage / self.config.experiment / "runs"


class CheckpointJob(_Job):
    """A job that reads a checkpoint's weights."""

    bundle: Bundle
    checkpoint: Link
    resources: Scoring
    slices: tuple[str, ...] = ()
    group_by: str | None = None
    show_examples: bool = False
    params: dict[str, Any] = {}
    inherited: list[str] = []  # Parameters of other code than this recipe, which takes only those it declares.
    snapshot: Any = None  # Another evaluation's, to score the very same data.
    as_of: datetime | None = None
    own_params: dict[str, Any] | None = None  # The checkpoint's, with their paths leading into today's project.

    @property
    def code_used(self) -> CodeUsed:
        return "stored" if self.bundle.is_copy else "current"

    @property
    def storage(self) -> Location:
        """The store that the checkpoint is in; for a run that stands alone, its own folder."""
        run = Location(self.checkpoint.uri).parent.parent
        return run.parent.parent.parent if run.parent.name == "runs" else run


class EvaluateJob(CheckpointJob):
    kind: Literal["evaluate"] = "evaluate"
    force: bool = False
    needs_slices: bool = True  # A champion's own code may be older than a key.

    @property
    def needs(self) -> list[str]:
        return ["dataset", "eval_step"]


class PredictJob(CheckpointJob):
    kind: Literal["predict"] = "predict"
    out: str
    input: str | None = None
    format: TableFormat = "parquet"

    @property
    def needs(self) -> list[str]:
        return ["predict_step", *([] if self.input else ["dataset"])]

    def refuse_used_folder(self) -> None:
        if Location(self.out).first_names():
            raise InputError(f"{self.out} is not empty, and its files would mix with the predictions. Choose another.")


class AverageJob(CheckpointJob):
    """Its `checkpoint` is the first ingredient, which gives the recipe and all that is not averaged."""

    kind: Literal["average"] = "average"
    others: list[Link]
    out: str  # The new run's folder.
    greedy: bool = False
    is_scored: bool = True

    @property
    def needs(self) -> list[str]:
        return ["dataset", "eval_step"] if self.is_scored else []


class Side(Record):
    """One checkpoint of a comparison, with a job for each code that is to score it. Only the first must succeed."""

    name: str
    jobs: dict[CodeUsed, EvaluateJob]
    is_champion: bool = False

    def unscored(self, cause: Exception) -> str:
        if not self.is_champion:
            return str(cause)
        return (
            f"The champion, {self.name}, cannot be scored with its own code, and code that has changed could "
            f"handicap it. So nothing is promoted without --force. {cause}"
        )


class _OfParts(_Job):
    """Several evaluations on one group of workers."""

    @property
    def parts(self) -> list[EvaluateJob]:
        raise NotImplementedError

    @property
    def first(self) -> EvaluateJob:
        return self.parts[0]

    @property
    def resources(self) -> Scoring:
        return self.first.resources

    @property
    def storage(self) -> Location:
        return self.first.storage


class CompareJob(_OfParts):
    kind: Literal["compare"] = "compare"
    sides: list[Side]
    on_both: bool = False  # If the second one's own snapshot gives other examples, both are scored on those too.

    @property
    def parts(self) -> list[EvaluateJob]:
        return [job for side in self.sides for job in side.jobs.values()]


class SuiteJob(_OfParts):
    kind: Literal["suite"] = "suite"
    jobs: list[EvaluateJob]

    @property
    def parts(self) -> list[EvaluateJob]:
        return self.jobs


Job = TrainJob | SweepJob | EvaluateJob | PredictJob | AverageJob | CompareJob | SuiteJob


class DriverOrder(_Sent):
    """A line of a driver's input. `check` refuses bad input, and `describe` says what the cluster would give."""

    do: Literal["run", "check", "describe"]
    job: Annotated[Job, Field(discriminator="kind")]
    marker: str | None = None  # For `describe`: a file in the store, which every node should see.
    secrets: dict[str, str] = {}  # Those that the flow knows, for a driver on its own machine.

    def to_bytes(self) -> bytes:
        return json.dumps(dict(self) | {"job": json.loads(self.job.to_bytes())}).encode()
