# A SLURM cluster of NVIDIA nodes, with PyTorch in an Apptainer image.
# Every name and path here is an example. See the script with `leverbook launch ... --dry-run`.
partition: gpu
account: my-project
time: 00:30:00                # for a workload that has no `time` of its own
sbatch_flags: [--exclusive, --mem=0]

gpus_per_node: 4              # a script that then trains on the CPU is stopped
cpus_per_rank: 16
cpu_bind: cores

setup:                        # run by bash on the host, once for each job
  - module load apptainer

paths:                        # bound into the container; a workload can write {data}
  data: /shared/data
local_scratch: /tmp

container:                    # leave out to run on the host, and activate Python in `setup`
  image: /shared/images/pytorch.sif
  gpu: nv

network:                      # for jobs of several nodes
  interface: ib0
  hcas: [mlx5_0, mlx5_1]
  env:
    NCCL_DEBUG: WARN
