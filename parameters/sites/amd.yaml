# A SLURM cluster of AMD Instinct nodes, with PyTorch in a virtual environment.
# Every name and path here is an example. See the script with `leverbook launch ... --dry-run`.
partition: gpu
account: my-project
# qos: normal
# reservation: tuning-week
# constraint: mi300x
time: 00:30:00                # for a workload that has no `time` of its own
sbatch_flags: [--exclusive, --mem=0]

gpus_per_node: 8              # a script that then trains on the CPU is stopped
# gpu_type: mi300x            # where the cluster insists on --gres=gpu:TYPE:N
cpus_per_rank: 12
cpu_bind: cores
mem_bind: local

# Run by bash as they stand, once for each job. A line that fails ends the job.
setup:
  - module load rocm
  - source ~/venvs/torch/bin/activate

# Each node must be able to read these. A workload can write {data}.
paths:
  data: /shared/data
local_scratch: /tmp           # each rank gets its own TMPDIR and MIOpen database here

env:
  HSA_NO_SCRATCH_RECLAIM: 1

network:                      # for jobs of several nodes
  interface: ib0
  hcas: [mlx5_0, mlx5_1, mlx5_2, mlx5_3]
  env:
    NCCL_DEBUG: WARN          # RCCL reads NCCL's names
