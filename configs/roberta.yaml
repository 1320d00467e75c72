# keepbest train configs/roberta.yaml params.data=FOLDER storage=s3://BUCKET/PREFIX
# Small enough for a CPU. The recipe's defaults are the size of roberta-base.
experiment: roberta
recipe: ../examples/roberta.py:MaskedLM
params: {width: 64, layers: 2, length: 64, lr: 4e-3, scored_blocks: 101}
seed: 0
steps: 120
batch_size: 8
workers: 2
checkpoint: {every_steps: 40, metric: val_loss, mode: min}
evaluate: {split: val}
