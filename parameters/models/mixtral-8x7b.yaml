# The shape of mistralai/Mixtral-8x7B-v0.1.
layers: 32
hidden: 4096
ffn: 14336
heads: 32
kv_heads: 8
vocab: 32000
experts: 8
topk: 2
