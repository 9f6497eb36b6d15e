# General levers for PyTorch training on ROCm, CUDA or CPUs. They need no edit of the script.
# Each one's source says that it can help, and a campaign finds out whether it does.
# The GPU levers have not been run on a GPU by this project.
format: 1
levers:
  # The loader
  - id: loader_workers_4
    about: Load batches in 4 processes a rank.
    env: {LEVER_LOADER_NUM_WORKERS: "4"}
    hook: hooks/arguments.py
    proof: "lever: num_workers=4"
    helps: [dataloader]
    fixes: [slow_loader]
    source: &loader https://docs.pytorch.org/docs/stable/data.html
  - id: loader_workers_8
    about: Load batches in 8 processes a rank.
    env: {LEVER_LOADER_NUM_WORKERS: "8"}
    hook: hooks/arguments.py
    proof: "lever: num_workers=8"
    helps: [dataloader]
    fixes: [slow_loader]
    source: *loader
  - id: loader_persistent
    about: Keep the loader's workers between epochs. Needs workers.
    env: {LEVER_LOADER_PERSISTENT_WORKERS: "True"}
    hook: hooks/arguments.py
    proof: "lever: persistent_workers=True"
    helps: [dataloader]
    fixes: [slow_loader]
    source: *loader
  - id: loader_prefetch_4
    about: Have each worker prepare 4 batches ahead, not 2. Needs workers.
    env: {LEVER_LOADER_PREFETCH_FACTOR: "4"}
    hook: hooks/arguments.py
    proof: "lever: prefetch_factor=4"
    helps: [dataloader]
    fixes: [slow_loader]
    source: *loader
  - id: loader_pinned
    about: Put batches in page-locked memory, from which copies to the GPU are faster.
    env: {LEVER_LOADER_PIN_MEMORY: "True"}
    hook: hooks/arguments.py
    proof: "lever: pin_memory=True"
    helps: [transfer, host_sync]
    when: {vendor: any}
    fixes: [pageable_copy]
    source: *loader

  # The host
  - id: one_thread
    about: One CPU thread a rank, so that ranks and workers do not fight over cores.
    # MKL's variable overrides OpenMP's.
    env: {OMP_NUM_THREADS: "1", MKL_NUM_THREADS: "1"}
    helps: [host_other, host_cpu, straggler]
    fixes: [straggler]
    needs: [threads]
    source: https://docs.pytorch.org/docs/stable/threading_environment_variables.html
  - id: gc_less_often
    about: Let Python collect garbage seldom. Objects in reference cycles then live longer.
    env: {LEVER_GC_THRESHOLD: "100000"}
    hook: hooks/switches.py
    proof: "lever: gc_threshold="
    helps: [host_other]
    fixes: [host_stall]
    risk: medium
    source: https://docs.python.org/3/library/gc.html#gc.set_threshold

  # The allocator. These options are merged into the job's own PYTORCH_*ALLOC_CONF.
  - id: expandable_segments
    about: Grow GPU memory segments in place, which spares re-allocation when shapes vary.
    env: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:True"}
    helps: [host_sync]
    risk: medium
    when: {vendor: any, torch: ">=2.1"}
    fixes: [allocator_churn]
    status: blocked
    evidence: PyTorch accepts the option there, and does nothing with it.
    stack: {vendor: amd, rocm: "<7"}
    source: &allocator https://docs.pytorch.org/docs/stable/notes/cuda.html#memory-management
  - id: cuda_malloc_async
    about: Use CUDA's stream-ordered allocator in place of PyTorch's own.
    env: {PYTORCH_CUDA_ALLOC_CONF: "backend:cudaMallocAsync"}
    helps: [host_sync]
    risk: medium
    when: {vendor: nvidia, cuda: ">=11.4", torch: ">=2.0"}
    fixes: [allocator_churn]
    source: *allocator
  - id: caching_allocator
    about: Let PyTorch keep freed GPU memory for reuse, which these variables had turned off.
    env: {PYTORCH_NO_CUDA_MEMORY_CACHING: null, PYTORCH_NO_HIP_MEMORY_CACHING: null}
    fixes: [allocator_churn]
    when: {vendor: any}
    source: *allocator
  - id: no_empty_cache
    about: Skip the script's calls of torch.cuda.empty_cache(), each of which waits for the GPU.
    env: {LEVER_NO_EMPTY_CACHE: "True"}
    hook: hooks/switches.py
    proof: "lever: no_empty_cache=True"
    fixes: [allocator_churn]
    when: {vendor: any}
    source: *allocator

  # Collectives
  - id: nccl_high_priority
    about: Run collectives on a high-priority stream.
    env: {TORCH_NCCL_HIGH_PRIORITY: "1"}
    helps: [communication]
    when: {vendor: nvidia, torch: ">=2.4"}
    fixes: [exposed_collectives]
    needs: [ranks]
    source: https://docs.pytorch.org/docs/stable/torch_nccl_environment_variables.html
  - id: rccl_high_priority
    about: Run collectives on high-priority streams, with two hardware queues for each priority.
    env: {TORCH_NCCL_HIGH_PRIORITY: "1", GPU_MAX_HW_QUEUES: "2"}
    helps: [communication]
    when: {vendor: amd, torch: ">=2.4"}
    fixes: [exposed_collectives]
    needs: [ranks]
    source: &rocm https://rocm.docs.amd.com/en/latest/how-to/tuning-guides/mi300x/workload.html
  - id: rccl_channels_112
    about: Give RCCL more channels. They take compute units from the model.
    env: {NCCL_MIN_NCHANNELS: "112"}
    helps: [communication]
    risk: medium
    when: {gpu: [MI300, MI325, MI350, MI355]}
    fixes: [exposed_collectives]
    needs: [ranks]
    source: *rocm
  - id: ddp_bucket_views
    about: Keep gradients inside DDP's buckets, which spares a copy each way.
    env: {LEVER_DDP_GRADIENT_AS_BUCKET_VIEW: "True"}
    hook: hooks/arguments.py
    proof: "lever: gradient_as_bucket_view=True"
    helps: [communication, memory_bandwidth]
    fixes: [exposed_collectives]
    source: &ddp https://docs.pytorch.org/docs/stable/generated/torch.nn.parallel.DistributedDataParallel.html
  - id: ddp_buckets_100
    about: Reduce gradients in buckets of 100 MiB, not 25.
    env: {LEVER_DDP_BUCKET_CAP_MB: "100"}
    hook: hooks/arguments.py
    proof: "lever: bucket_cap_mb=100"
    helps: [communication]
    fixes: [small_collectives]
    needs: [ranks]
    source: *ddp
  - id: ddp_buckets_10
    about: Reduce gradients in buckets of 10 MiB, so that more of it overlaps the backward pass.
    env: {LEVER_DDP_BUCKET_CAP_MB: "10"}
    hook: hooks/arguments.py
    proof: "lever: bucket_cap_mb=10 "
    fixes: [exposed_collectives]
    needs: [ranks]
    source: *ddp
  - id: ddp_bf16_compress
    about: Send gradients in bfloat16, at half the bytes.
    env: {LEVER_GRADIENT_COMPRESSION: bf16}
    hook: hooks/arguments.py
    proof: "lever: gradient_compression=bf16"
    fixes: [exposed_collectives]
    needs: [ranks]
    risk: high
    when: {vendor: any}
    source: https://docs.pytorch.org/docs/stable/ddp_comm_hooks.html

  # Kernels
  - id: tunable_op
    about: Time rocBLAS's and hipBLASLt's solutions for each GEMM shape, and keep the fastest.
    env: {PYTORCH_TUNABLEOP_ENABLED: "1", PYTORCH_TUNABLEOP_FILENAME: "{run_dir}/tunableop.csv"}
    helps: [compute]
    risk: high
    when: {vendor: amd, torch: ">=2.3"}
    fixes: [inefficient_gemm]
    startup_s: 300
    source: https://docs.pytorch.org/docs/stable/cuda.tunable.html
  - id: hipblaslt
    about: Prefer hipBLASLt to rocBLAS. Recent releases already do on recent GPUs.
    env: {TORCH_BLAS_PREFER_HIPBLASLT: "1"}
    helps: [compute]
    when: {vendor: amd, torch: ">=2.4"}
    fixes: [inefficient_gemm]
    source: https://docs.pytorch.org/docs/stable/backends.html#torch.backends.cuda.preferred_blas_library
  - id: convolution_search
    about: Search for the fastest convolution algorithms. It loses when input shapes vary.
    env: {LEVER_CUDNN_BENCHMARK: "True"}
    hook: hooks/switches.py
    proof: "lever: cudnn_benchmark=True"
    helps: [compute]
    risk: medium
    when: {vendor: any}
    fixes: [slow_kernel]
    startup_s: 60
    source: https://docs.pytorch.org/docs/stable/backends.html#torch.backends.cudnn.benchmark
  - id: channels_last
    about: Keep convolutions in the layout that their kernels work in, which spares transposes.
    env: {LEVER_CHANNELS_LAST: "True", PYTORCH_MIOPEN_SUGGEST_NHWC: "1"}
    hook: hooks/model.py
    proof: "lever: channels_last=True"
    fixes: [layout_transposes]
    risk: medium
    source: https://docs.pytorch.org/tutorials/intermediate/memory_format_tutorial.html
  - id: sdpa_attention
    about: Use a fused attention kernel, in a Transformers model or in nn.MultiheadAttention.
    env: {LEVER_SDPA: "True"}
    hook: hooks/model.py
    proof: "lever: sdpa="
    fixes: [unfused_attention]
    when: {torch: ">=2.1"}
    source: https://docs.pytorch.org/docs/stable/generated/torch.nn.functional.scaled_dot_product_attention.html
  - id: cudnn_attention
    about: Prefer cuDNN's fused attention kernel to PyTorch's own.
    env: {LEVER_CUDNN_ATTENTION: "True"}
    hook: hooks/switches.py
    proof: "lever: cudnn_attention=True"
    fixes: [slow_kernel]
    needs: [attention]
    risk: medium
    when: {vendor: nvidia, torch: ">=2.6"}
    source: https://docs.pytorch.org/docs/stable/generated/torch.nn.attention.sdpa_kernel.html
  - id: ck_attention
    about: Prefer Composable Kernel's flash attention to AOTriton's, where PyTorch was built with it.
    env: {TORCH_ROCM_FA_PREFER_CK: "1"}
    fixes: [slow_kernel]
    needs: [attention]
    risk: medium
    when: {vendor: amd, torch: ">=2.7"}
    source: https://docs.pytorch.org/docs/stable/backends.html#torch.backends.cuda.preferred_rocm_fa_library
  - id: fused_optimizer
    about: Update all weights in one kernel (Adam, AdamW, SGD).
    env: {LEVER_OPTIMIZER_FUSED: "True"}
    hook: hooks/arguments.py
    proof: "lever: fused=True"
    helps: [host_dispatch, memory_bandwidth]
    when: {torch: ">=2.4"}
    fixes: [unfused_optimizer]
    source: https://docs.pytorch.org/docs/stable/optim.html

  # The compiler. It works in the second step, so keep two warm-up steps or more.
  - id: compile
    about: Fuse the model's kernels with torch.compile.
    env: {LEVER_COMPILE: default}
    hook: hooks/model.py
    proof: "lever: compile=default"
    helps: [host_dispatch, memory_bandwidth]
    risk: medium
    when: {torch: ">=2.2"}
    fixes: [unfused_chain, launch_bound]
    startup_s: 120
    source: &compile https://docs.pytorch.org/docs/stable/generated/torch.compile.html
  - id: compile_graphs
    about: Compile, and replay the kernels as a graph. Needs fixed shapes and more memory.
    env: {LEVER_COMPILE: reduce-overhead}
    hook: hooks/model.py
    proof: "lever: compile=reduce-overhead"
    helps: [host_dispatch]
    risk: high
    when: {vendor: any, torch: ">=2.2"}
    fixes: [launch_bound]
    startup_s: 150
    source: *compile

  # Precision. The loss guard sees only a short run, so check convergence before keeping these.
  - id: tf32
    about: Multiply float32 matrices in TensorFloat-32.
    env: {TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: "1"}
    helps: [compute]
    risk: medium
    when: {vendor: nvidia, cuda: ">=11"}
    fixes: [fp32_matmul]
    needs: [float32]
    source: https://docs.pytorch.org/docs/stable/cuda_environment_variables.html
  - id: bf16_autocast
    about: Run the forward pass in bfloat16 where autocast allows it.
    env: {LEVER_AUTOCAST: bfloat16}
    hook: hooks/model.py
    proof: "lever: autocast=bfloat16"
    helps: [compute, memory_bandwidth]
    risk: high
    when: {vendor: any, torch: ">=2.0"}
    fixes: [fp32_matmul]
    source: https://docs.pytorch.org/docs/stable/amp.html
