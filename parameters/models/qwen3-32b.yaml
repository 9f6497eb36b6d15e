# The shape of Qwen/Qwen3-32B.
layers: 64
hidden: 5120
ffn: 25600
heads: 64
kv_heads: 8
head_dim: 128
vocab: 151936
