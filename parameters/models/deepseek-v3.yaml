# The shape of deepseek-ai/DeepSeek-V3, without its multi-token prediction module.
layers: 61
hidden: 7168
ffn: 18432
heads: 128
head_dim: 128
vocab: 129280
experts: 256
topk: 8
moe_ffn: 2048
shared_ffn: 2048
dense_layers: 3
q_rank: 1536
kv_rank: 512
rope_dim: 64
