# A Ray cluster, through its Jobs API. The nodes supply their own S3 credentials.
experiment: roberta
recipe: ../examples/roberta.py:MaskedLM
params: {data: /mnt/shared/wikitext}
storage: s3://my-bucket/keepbest
steps: 100000
batch_size: 512
workers: {min: 2, max: 8}
device: gpu
accelerator_type: A100
strategy: fsdp
retries: 10
timeouts: {startup_seconds: 1200}
checkpoint: {every_minutes: 10, metric: val_loss, mode: min}
validation: {every_steps: 2000}
evaluate: {device: gpu, workers: 2}
cluster:
  address: http://raycluster-head-svc:8265
  grace_seconds: 900
  runtime_env:
    env_vars: {TOKENIZERS_PARALLELISM: "false"}
