# General levers for PyTorch training on ROCm, CUDA or CPUs. They need no edit of the script.
# Every one is untried: its source says that it can help, and a campaign finds out whether it does.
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
    source: &loader https://docs.pytorch.org/docs/stable/data.html
  - id: loader_workers_8
    about: Load batches in 8 processes a rank.
    env: {LEVER_LOADER_NUM_WORKERS: "8"}
    hook: hooks/arguments.py
    proof: "lever: num_workers=8"
    helps: [dataloader]
    source: *loader
  - id: loader_persistent
    about: Keep the loader's workers between epochs. Needs workers.
    env: {LEVER_LOADER_PERSISTENT_WORKERS: "True"}
    hook: hooks/arguments.py
    proof: "lever: persistent_workers=True"
    helps: [dataloader]
    source: *loader
  - id: loader_prefetch_4
    about: Have each worker prepare 4 batches ahead, not 2. Needs workers.
    env: {LEVER_LOADER_PREFETCH_FACTOR: "4"}
    hook: hooks/arguments.py
    proof: "lever: prefetch_factor=4"
    helps: [dataloader]
    source: *loader
  - id: loader_pinned
    about: Put batches in page-locked memory, from which copies to the GPU are faster.
    env: {LEVER_LOADER_PIN_MEMORY: "True"}
    hook: hooks/arguments.py
    proof: "lever: pin_memory=True"
    helps: [transfer, host_sync]
    when: {vendor: any}
    source: *loader

  # Threads
  - id: one_thread
    about: One CPU thread a rank, so that ranks and workers do not fight over cores.
    # MKL's variable overrides OpenMP's.
    env: {OMP_NUM_THREADS: "1", MKL_NUM_THREADS: "1"}
    helps: [host_other, host_cpu, straggler]
    source: https://docs.pytorch.org/docs/stable/threading_environment_variables.html

  # The allocator. PYTORCH_CUDA_ALLOC_CONF is the name that old and new releases both read.
  - id: expandable_segments
    about: Grow GPU memory segments in place, which spares re-allocation when shapes vary.
    env: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:True"}
    helps: [host_sync]
    risk: medium
    when: {vendor: any, torch: ">=2.1"}
    source: &allocator https://docs.pytorch.org/docs/stable/notes/cuda.html#memory-management
  - id: cuda_malloc_async
    about: Use CUDA's stream-ordered allocator in place of PyTorch's own.
    env: {PYTORCH_CUDA_ALLOC_CONF: "backend:cudaMallocAsync"}
    helps: [host_sync]
    risk: medium
    when: {vendor: nvidia, cuda: ">=11.4", torch: ">=2.0"}
    source: *allocator

  # Collectives
  - id: nccl_high_priority
    about: Run collectives on a high-priority stream.
    env: {TORCH_NCCL_HIGH_PRIORITY: "1"}
    helps: [communication]
    when: {vendor: nvidia, torch: ">=2.4"}
    source: https://docs.pytorch.org/docs/stable/torch_nccl_environment_variables.html
  - id: rccl_high_priority
    about: Run collectives on high-priority streams, with two hardware queues for each priority.
    env: {TORCH_NCCL_HIGH_PRIORITY: "1", GPU_MAX_HW_QUEUES: "2"}
    helps: [communication]
    when: {vendor: amd, torch: ">=2.4"}
    source: &rocm https://rocm.docs.amd.com/en/latest/how-to/tuning-guides/mi300x/workload.html
  - id: rccl_channels_112
    about: Give RCCL more channels. They take compute units from the model.
    env: {NCCL_MIN_NCHANNELS: "112"}
    helps: [communication]
    risk: medium
    when: {gpu: [MI300, MI325, MI350, MI355]}
    source: *rocm
  - id: ddp_bucket_views
    about: Keep gradients inside DDP's buckets, which spares a copy each way.
    env: {LEVER_DDP_GRADIENT_AS_BUCKET_VIEW: "True"}
    hook: hooks/arguments.py
    proof: "lever: gradient_as_bucket_view=True"
    helps: [communication, memory_bandwidth]
    source: &ddp https://docs.pytorch.org/docs/stable/generated/torch.nn.parallel.DistributedDataParallel.html
  - id: ddp_buckets_100
    about: Reduce gradients in buckets of 100 MiB, not 25.
    env: {LEVER_DDP_BUCKET_CAP_MB: "100"}
    hook: hooks/arguments.py
    proof: "lever: bucket_cap_mb=100"
    helps: [communication]
    source: *ddp

  # Kernels
  - id: tunable_op
    about: Time rocBLAS's and hipBLASLt's solutions for each GEMM shape, and keep the fastest.
    env: {PYTORCH_TUNABLEOP_ENABLED: "1", PYTORCH_TUNABLEOP_FILENAME: "{run_dir}/tunableop.csv"}
    helps: [compute]
    risk: high
    when: {vendor: amd, torch: ">=2.3"}
    source: https://docs.pytorch.org/docs/stable/cuda.tunable.html
  - id: hipblaslt
    about: Prefer hipBLASLt to rocBLAS. Recent releases already do on recent GPUs.
    env: {TORCH_BLAS_PREFER_HIPBLASLT: "1"}
    helps: [compute]
    when: {vendor: amd, torch: ">=2.4"}
    source: https://docs.pytorch.org/docs/stable/backends.html#torch.backends.cuda.preferred_blas_library
  - id: convolution_search
    about: Search for the fastest convolution algorithms. It loses when input shapes vary.
    hook: hooks/convolution_search.py
    helps: [compute]
    risk: medium
    when: {vendor: any}
    source: https://docs.pytorch.org/docs/stable/backends.html#torch.backends.cudnn.benchmark
  - id: fused_optimizer
    about: Update all weights in one kernel (Adam, AdamW, SGD).
    env: {LEVER_OPTIMIZER_FUSED: "True"}
    hook: hooks/arguments.py
    proof: "lever: fused=True"
    helps: [host_dispatch, memory_bandwidth]
    when: {torch: ">=2.4"}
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
    source: &compile https://docs.pytorch.org/docs/stable/generated/torch.compile.html
  - id: compile_graphs
    about: Compile, and replay the kernels as a graph. Needs fixed shapes and more memory.
    env: {LEVER_COMPILE: reduce-overhead}
    hook: hooks/model.py
    proof: "lever: compile=reduce-overhead"
    helps: [host_dispatch]
    risk: high
    when: {vendor: any, torch: ">=2.2"}
    source: *compile

  # Precision. The loss guard sees only a short run, so check convergence before keeping these.
  - id: tf32
    about: Multiply float32 matrices in TensorFloat-32.
    env: {TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: "1"}
    helps: [compute]
    risk: medium
    when: {vendor: nvidia, cuda: ">=11"}
    source: https://docs.pytorch.org/docs/stable/cuda_environment_variables.html
  - id: bf16_autocast
    about: Run the forward pass in bfloat16 where autocast allows it.
    env: {LEVER_AUTOCAST: bfloat16}
    hook: hooks/model.py
    proof: "lever: autocast=bfloat16"
    helps: [compute, memory_bandwidth]
    risk: high
    when: {vendor: any, torch: ">=2.0"}
    source: https://docs.pytorch.org/docs/stable/amp.html
