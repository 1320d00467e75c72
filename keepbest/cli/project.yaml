# Deployments. `keepbest up` registers them; with servers that already run, use `prefect deploy --all`.
# Each is named for the project, so that another project on the same server does not replace it.
name: "PROJECT"

definitions:
  pool: &pool {name: keepbest}
  # While one run is going, others that come due are cancelled, not queued.
  # So runs that piled up while the worker was down give one run, not a backlog.
  one_at_a_time: &one_at_a_time {limit: 1, collision_strategy: CANCEL_NEW}

deployments:
  - name: "PROJECT"
    description: Every night, train a new run, evaluate it, and let it challenge the champion.
    entrypoint: keepbest.flows.nightly:retrain
    work_pool: *pool
    parameters: {config: config.yaml}
    schedules: [{cron: "0 2 * * *", timezone: UTC}]
    concurrency_limit: *one_at_a_time

  - name: "PROJECT"
    description: Every morning, score the champion on the newest data.
    entrypoint: keepbest.flows.nightly:monitor
    work_pool: *pool
    parameters: {ref: digits@champion, config: config.yaml}
    schedules: [{cron: "0 6 * * *", timezone: UTC}]
    concurrency_limit: *one_at_a_time

  - name: "PROJECT"
    description: Predict with the champion, into a folder for each day. Its schedule is off until you make it active.
    entrypoint: keepbest.flows.prediction:predict
    work_pool: *pool
    parameters: {ref: digits@champion, config: config.yaml, out: "predictions/{as_of}"}
    schedules: [{cron: "0 7 * * *", timezone: UTC, active: false}]
    concurrency_limit: *one_at_a_time

  - name: "PROJECT"
    description: Train a config. Give a run name in the overrides to resume or extend that run.
    entrypoint: keepbest.flows.training:train
    work_pool: *pool
    parameters: {config: config.yaml}

  - name: "PROJECT"
    description: Evaluate any checkpoint.
    entrypoint: keepbest.flows.evaluation:evaluate
    work_pool: *pool
    parameters: {ref: digits@best, config: config.yaml}

  - name: "PROJECT"
    description: Run a config's sweep. With the name of an existing sweep, resume or extend it.
    entrypoint: keepbest.flows.searching:sweep
    work_pool: *pool
    parameters: {config: config.yaml}

  - name: "PROJECT"
    description: Every Sunday, remove leftovers and old runs. Its schedule is off until you make it active.
    entrypoint: keepbest.flows.upkeep:gc
    work_pool: *pool
    parameters: {config: config.yaml, older_than: 30d, keep_runs: 10}
    schedules: [{cron: "0 12 * * 0", timezone: UTC, active: false}]
    concurrency_limit: *one_at_a_time
