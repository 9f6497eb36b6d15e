# The shape of Qwen/Qwen3-8B.
layers: 36
hidden: 4096
ffn: 12288
heads: 32
kv_heads: 8
vocab: 151936
