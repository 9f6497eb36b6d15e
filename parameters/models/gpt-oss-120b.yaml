# The shape of openai/gpt-oss-120b.
layers: 36
hidden: 2880
ffn: 2880
heads: 64
kv_heads: 8
head_dim: 64
vocab: 201088
experts: 128
topk: 4
window: 128
windowed_layers: 18
