# The shape of mistralai/Mixtral-8x22B-v0.1.
layers: 56
hidden: 6144
ffn: 16384
heads: 48
kv_heads: 8
vocab: 32000
experts: 8
topk: 2
