experiment: digits
recipe: ../examples/digits.py:Digits
params: {lr: 5e-3}
seed: 0
epochs: 20
batch_size: 48
workers: 2
device: cpu
checkpoint: {every_epochs: 2, metric: val_loss, mode: min}
promote: {split: test, metric: test_loss, mode: min, floors: {test_accuracy: 0.9}}
