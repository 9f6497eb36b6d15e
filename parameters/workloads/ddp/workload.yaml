# A real PyTorch script that starves itself of data. It runs on a CPU, in a few seconds.
# {python} is the Python that runs Leverbook; in your own workload, plain `python` is usual.
command: >-
  {python} train.py --workers {workers} --batch {batch} --read-ms {read_ms}
  --checkpoints {run_dir}
nodes: 1
ranks_per_node: 1
once_per: rank # it always joins a process group, so a lone process needs RANK too
settings: {workers: 0, batch: 16, read_ms: 2}
env: {OMP_NUM_THREADS: "1"}
samples_per_step: "{batch}" # for each rank
steps_per_epoch: "4096 / {batch} / {ranks}"
warmup_steps: 8 # enough to use up what loader workers fetch ahead
steps: 24 # time this many, then stop
levers:
  - id: workers_4
    settings: {workers: 4}
    helps: [dataloader]
  - id: batch_8192 # more than the data set holds, so the script fails
    settings: {batch: 8192}
    helps: [host_dispatch]
    risk: high
  - id: two_arenas # a placebo
    env: {MALLOC_ARENA_MAX: "2"}
    helps: [host_other]
