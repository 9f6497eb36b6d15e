# The shape of Qwen/Qwen3-235B-A22B.
layers: 94
hidden: 4096
ffn: 12288
heads: 64
kv_heads: 4
head_dim: 128
vocab: 151936
experts: 128
topk: 8
moe_ffn: 1536
