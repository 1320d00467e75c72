# keepbest train configs/lora.yaml params.data=FOLDER
# Small enough for a CPU.
experiment: lora
recipe: ../examples/lora.py:Lora
params: {length: 64, scored_blocks: 96}
seed: 0
steps: 120
batch_size: 4
checkpoint: {every_steps: 30, metric: val_loss, mode: min}
evaluate: {split: val}
