# Deployments. `keepbest up` registers them; with servers of your own, run `prefect deploy --all`.
name: keepbest

definitions:
  pool: &pool {name: keepbest}
  # The overlap policy: while one run is going, others that come due are cancelled, not queued.
  # So runs that piled up while the worker was down give one run, not a backlog.
  one_at_a_time: &one_at_a_time {limit: 1, collision_strategy: CANCEL_NEW}

deployments:
  - name: manual
    description: Train a config. Give a run name in the overrides to resume or extend that run.
    entrypoint: keepbest.flows.training:train
    work_pool: *pool
    parameters: {config: configs/digits.yaml}

  - name: nightly
    description: Train a new run every night.
    entrypoint: keepbest.flows.training:train
    work_pool: *pool
    parameters: {config: configs/digits.yaml}
    schedules: [{cron: "0 2 * * *", timezone: UTC}]
    concurrency_limit: *one_at_a_time

  - name: manual
    description: Run a config's sweep. With the name of an existing sweep, resume or extend it.
    entrypoint: keepbest.flows.searching:sweep
    work_pool: *pool
    parameters: {config: configs/digits.yaml}

  - name: manual
    description: Evaluate any checkpoint.
    entrypoint: keepbest.flows.evaluation:evaluate
    work_pool: *pool
    parameters: {ref: digits@best}

  - name: nightly
    description: Evaluate the experiment's best checkpoint every morning. The config names the store.
    entrypoint: keepbest.flows.evaluation:evaluate
    work_pool: *pool
    parameters: {ref: digits@best, config: configs/digits.yaml}
    schedules: [{cron: "0 6 * * *", timezone: UTC}]
    concurrency_limit: *one_at_a_time

  - name: after-train
    description: Evaluate the best checkpoint of each run that finishes.
    entrypoint: keepbest.flows.evaluation:evaluate
    work_pool: *pool
    triggers:
      - expect: [keepbest.run.finished]
        match: {prefect.resource.id: keepbest.run.*, keepbest.experiment: digits}
        parameters: {ref: "{{ event.payload.uri }}"}

  - name: after-evaluate
    description: Let each evaluated checkpoint challenge the champion, if its config has a promote block.
    entrypoint: keepbest.flows.promotion:promote
    work_pool: *pool
    triggers:
      - expect: [keepbest.candidate.evaluated]
        match: {prefect.resource.id: keepbest.run.*, keepbest.experiment: digits}
        parameters: {ref: "{{ event.payload.uri }}", config: "{{ event.payload.config }}"}

  - name: weekly
    description: Remove leftovers and old runs. Its schedule is off until you make it active.
    entrypoint: keepbest.flows.upkeep:gc
    work_pool: *pool
    parameters: {config: configs/digits.yaml, older_than: 30d, keep_runs: 10}
    schedules: [{cron: "0 12 * * 0", timezone: UTC, active: false}]
    concurrency_limit: *one_at_a_time
