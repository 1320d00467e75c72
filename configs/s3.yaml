# Credentials and the endpoint come from the usual AWS_* settings, never from this file.
experiment: digits
recipe: ../examples/digits.py:Digits
storage: s3://my-bucket/keepbest
epochs: 20
batch_size: 48
workers: 2
checkpoint: {every_epochs: 2, metric: val_loss, mode: min, keep_best: 3, keep_last: 2}
