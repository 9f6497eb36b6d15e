# The shape of meta-llama/Llama-3.1-405B.
layers: 126
hidden: 16384
ffn: 53248
heads: 128
kv_heads: 8
vocab: 128256
seq_len: 8192
