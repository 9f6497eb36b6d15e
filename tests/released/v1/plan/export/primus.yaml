# 1. PP 2, DP 4, 1f1b, ZeRO-1, micro-batch 8
# Run with CUDA_DEVICE_MAX_CONNECTIONS=1
overrides:
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 2
  context_parallel_size: 1
  expert_model_parallel_size: 1
  micro_batch_size: 8
  global_batch_size: 32
  seq_length: 1024
  sequence_parallel: false
  num_virtual_stages_per_pipeline_rank: null
  pipeline_model_parallel_layout: null
  recompute_granularity: null
  recompute_method: null
  recompute_num_layers: null
  use_distributed_optimizer: true
  use_torch_fsdp2: false
  use_megatron_fsdp: false
  overlap_grad_reduce: true
  overlap_param_gather: true
  gradient_accumulation_fusion: true
  cross_entropy_loss_fusion: true
  cross_entropy_fusion_impl: te
  fp8: null
  num_layers_per_virtual_pipeline_stage: null
  decoder_first_pipeline_num_layers: null
  decoder_last_pipeline_num_layers: null
  account_for_embedding_in_pipeline_split: false
  account_for_loss_in_pipeline_split: false
  patch_zero_bubble: false
  patch_primus_pipeline: false
