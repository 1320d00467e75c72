experiment: gan
recipe: ../examples/gan.py:DigitsGAN
seed: 0
steps: 4000
batch_size: 64
workers: 2
device: cpu
checkpoint: {every_steps: 250, metric: val_frechet, mode: min}
# Sample quality has no per-example inputs, and so no interval: only a margin can promote it.
promote: {metric: test_frechet, mode: min, margin: 0.02, decisions: false}
