experiment: daily
recipe: ../examples/daily.py:Daily
params: {days: days}
seed: 0
epochs: 3
batch_size: 100
device: cpu
checkpoint: {metric: val_loss, mode: min}
skip_unchanged: true # A night with no new file trains nothing.
promote: {metric: test_loss, mode: min, floors: {test_accuracy: 0.8}}
