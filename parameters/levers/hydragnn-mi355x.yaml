# Levers for HydraGNN's MACE force field on MI355X, for parameters/workloads/hydragnn/train.yaml.
#
# The levers and figures come from AMD's ai4science-studio: 2 nodes of 8 GPUs, batch 400, fp64,
# 8 persistent workers, 50 batches an epoch. Each figure compares two single runs, and the unchanged
# workload took from 76.0 to 92.5 s an epoch. So the statuses here differ from AMD's: only crashes
# are settled. This project has run none of them on that hardware.
format: 1
levers:
  - id: batch_800
    about: Double the batch, from 400.
    settings: {batch: "800"}
    helps: [host_dispatch]
    risk: medium
    source: &amd https://github.com/AMDResearch/ai4science-studio/blob/1c6ff07820378ae0c6114b902012f5210d7084c5/material_science/models/HydraGNN/recipes/perf-optimizer-loop/lever_catalog.yaml
    status: inconclusive
    evidence: >-
      Listed as a regression because epochs took 57% and 87% longer. But those epochs held twice
      the samples, so throughput rose by 27.6% and 6.8%. Loss was not recorded.
    stack: &tested {gpu: [MI355X], rocm: "7.2", torch: "2.10"}

  - id: torch_compile_e3nn
    about: Fuse the model's many small kernels with torch.compile.
    env: {LEVER_COMPILE: reduce-overhead}
    hook: hooks/model.py
    proof: "lever: compile="
    helps: [host_dispatch]
    risk: high
    source: *amd
    status: blocked
    evidence: >-
      The force loss differentiates through a gradient, and compiled graphs do not support a
      second backward pass. Six attempts failed.
    stack: *tested

  - id: torch_jit_script
    about: Turn the MACE stack into TorchScript.
    env: {LEVER_SCRIPT: MACEStack}
    hook: hooks/model.py
    proof: "lever: script=MACEStack"
    helps: [host_dispatch]
    risk: high
    source: *amd
    status: blocked
    evidence: TorchScript cannot expand **conv_args, at line 397 of MACEStack.py.
    stack: *tested

  - id: rccl_high_priority
    about: Run collectives on high-priority streams, with two hardware queues for each priority.
    env: {TORCH_NCCL_HIGH_PRIORITY: "1", GPU_MAX_HW_QUEUES: "2"}
    helps: [communication]
    when: {vendor: amd}
    source: *amd
    status: inconclusive
    evidence: >-
      Listed as accepted for 75.0 s an epoch against 76.0 (job 7187). That is 1.3%, read at a
      resolution of 0.5 s, and far inside the spread of the baseline.
    stack: *tested

  - id: tunable_op_live
    about: Tune each GEMM shape when training first meets it.
    env:
      PYTORCH_TUNABLEOP_ENABLED: "1"
      PYTORCH_TUNABLEOP_TUNING: "1"
      PYTORCH_TUNABLEOP_FILENAME: "{run_dir}/tunableop.csv"
    helps: [compute]
    risk: high
    when: {vendor: amd}
    source: *amd
    status: blocked
    evidence: All 16 GPUs had a memory access fault during tuning (job 7188).
    stack: *tested

  - id: tunable_op_warmup_then_use
    about: Tune GEMMs in the first step only, and use the results from then on.
    env: {PYTORCH_TUNABLEOP_ENABLED: "1", PYTORCH_TUNABLEOP_FILENAME: "{run_dir}/tunableop.csv"}
    hook: hooks/tune_then_use.py
    proof: "lever: tuned=[1-9]"
    helps: [compute]
    risk: high
    when: {vendor: amd, torch: ">=2.4"}
    source: *amd
    status: blocked
    evidence: A separate five-batch tuning job had the same fault and wrote no results (job 7201).
    stack: *tested

  - id: num_workers_12
    about: Load batches in 12 processes a rank, not 8.
    settings: {workers: "12"}
    helps: [dataloader]
    source: *amd
    status: inconclusive
    evidence: Epochs were 12.4% shorter in one campaign and 10.7% longer in the next.
    stack: *tested

  - id: nccl_minchannels
    about: Give RCCL 112 channels.
    env: {NCCL_MIN_NCHANNELS: "112"}
    helps: [communication]
    risk: medium
    when: {vendor: amd, nodes: ">=8"}
    source: *amd
    status: inconclusive
    evidence: One run on 2 nodes took 10.3% longer (job 7202). It is untried on 8 or more.
    stack: {<<: *tested, nodes: "2"}

  - id: precision_fp32
    about: Train in fp32, at half the bytes, to see whether arithmetic or memory sets the pace.
    settings: {precision: fp32}
    helps: [compute, memory_bandwidth]
    diagnostic: true
    source: *amd
    status: inconclusive
    evidence: >-
      One run took 79 s an epoch against 78 (job 7203). That argues against a limit in the GPU. It
      cannot tell launch overhead from the loader, barriers or other host work.
    stack: *tested

  - id: kernel_trace_diag_only
    about: Record every kernel of one run with Omnistat. It stores about 1,000 times the series.
    env: {OMNISTAT_KERNEL_TRACE: "1"}
    diagnostic: true
    risk: medium
    when: {vendor: amd}
    source: *amd

  - id: precision_bf16
    about: Train in bfloat16.
    settings: {precision: bf16}
    helps: [compute, memory_bandwidth]
    risk: high
    source: *amd
    status: blocked
    evidence: Excluded without a run, since so few digits break the model's equivariance.
