# keepbest train configs/spelling.yaml
experiment: spelling
recipe: ../examples/spelling.py:Speller
seed: 0
steps: 300
batch_size: 64
checkpoint: {every_steps: 100, metric: val_bleu, mode: max}
