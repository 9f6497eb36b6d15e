# The shape of Qwen/Qwen3-30B-A3B.
layers: 48
hidden: 2048
ffn: 6144
heads: 32
kv_heads: 4
head_dim: 128
vocab: 151936
experts: 128
topk: 8
moe_ffn: 768
