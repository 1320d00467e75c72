# keepbest train configs/retrieval.yaml
experiment: retrieval
recipe: ../examples/retrieval.py:Ranker
seed: 0
epochs: 4
batch_size: 256
checkpoint: {metric: val_ndcg, mode: max}
