layers: 8
hidden: 1024
ffn: 4096
heads: 16
vocab: 32000
seq_len: 1024
