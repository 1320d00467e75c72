# One machine with four GPUs: keepbest train configs/gpu.yaml params.data=FOLDER
experiment: fashion
recipe: ../examples/fashion_mnist.py:FashionCNN
epochs: 8
batch_size: 512
workers: 4
device: gpu
loader_workers: 2
checkpoint: {metric: val_accuracy, mode: max}
evaluate: {device: gpu, batch_size: 2048}
