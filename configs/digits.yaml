experiment: digits
recipe: ../examples/digits.py:Digits
params: {lr: 5e-3}
seed: 0
epochs: 20
batch_size: 48
workers: 2
device: cpu
checkpoint: {every_epochs: 2, metric: val_loss, mode: min}
evaluate: {show_examples: true} # The report and MLflow show the worst examples. Remove this for private data.
promote: {split: test, metric: test_loss, mode: min, floors: {test_accuracy: 0.9}}
sweep: # Only for `keepbest sweep`.
  name: lr
  space:
    params.lr: {low: 1e-3, high: 1e-1, log: true}
    params.dropout: [0.0, 0.1, 0.3]
  trials: 12
