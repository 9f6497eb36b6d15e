# The shape of meta-llama/Meta-Llama-3-70B.
layers: 80
hidden: 8192
ffn: 28672
heads: 64
kv_heads: 8
vocab: 128256
seq_len: 8192
