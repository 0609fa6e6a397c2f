# python -m litpost.data.recall data/recall
# python -m litpost.models.reactive runs/memory/new data/recall/train.jsonl --config configs/memory/model.yaml
hidden_size: 96
intermediate_size: 256
num_hidden_layers: 3
num_attention_heads: 4
slots: 8
max_position_embeddings: 32
