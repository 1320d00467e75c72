# keepbest train configs/fashion_mnist.yaml params.data=FOLDER
experiment: fashion
recipe: ../examples/fashion_mnist.py:FashionCNN
seed: 0
epochs: 8
batch_size: 128
checkpoint: {metric: val_accuracy, mode: max}
sweep: # Only for `keepbest sweep`.
  name: lr
  space: {params.lr: [3e-4, 1e-3, 2e-3, 4e-3, 1e-2, 3e-2]}
  prune: {after_steps: 200, keep: 0.5}
