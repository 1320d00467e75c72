# keepbest train configs/characters.yaml params.data=book.txt
experiment: characters
recipe: ../examples/characters.py:Characters
seed: 0
steps: 1500
batch_size: 32
checkpoint: {every_steps: 250, metric: val_loss, mode: min}
