# keepbest train configs/diamonds.yaml params.data=diamonds.csv
experiment: diamonds
recipe: ../examples/table.py:Regressor
params: {target: price}
seed: 0
epochs: 40
batch_size: 256
checkpoint: {every_epochs: 4, metric: val_mae, mode: min}
