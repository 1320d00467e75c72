# keepbest train configs/fashion_mnist.yaml params.data=FOLDER
experiment: fashion
recipe: ../examples/fashion_mnist.py:FashionCNN
seed: 0
epochs: 8
batch_size: 128
checkpoint: {metric: val_accuracy, mode: max}
