format: 1
levers:
- id: layout_1
  about: PP 2, DP 4, 1f1b, ZeRO-1, micro-batch 8; projected at 0.116 s a step.
  env:
    MEGATRON_FLAGS: --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 --context-parallel-size 1 --expert-model-parallel-size 1 --micro-batch-size 8 --global-batch-size 32 --seq-length 1024 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --cross-entropy-loss-fusion --cross-entropy-fusion-impl te
    PRIMUS_OVERRIDES: tensor_model_parallel_size=1 pipeline_model_parallel_size=2 context_parallel_size=1 expert_model_parallel_size=1 micro_batch_size=8 global_batch_size=32 seq_length=1024 sequence_parallel=False use_distributed_optimizer=True use_torch_fsdp2=False use_megatron_fsdp=False overlap_grad_reduce=True overlap_param_gather=True gradient_accumulation_fusion=True cross_entropy_loss_fusion=True cross_entropy_fusion_impl=te account_for_embedding_in_pipeline_split=False account_for_loss_in_pipeline_split=False patch_zero_bubble=False patch_primus_pipeline=False
    CUDA_DEVICE_MAX_CONNECTIONS: '1'
  helps:
  - communication
  - compute
  risk: medium
  source: leverbook plan
