# The shape of meta-llama/Meta-Llama-3-8B.
layers: 32
hidden: 4096
ffn: 14336
heads: 32
kv_heads: 8
vocab: 128256
seq_len: 8192
