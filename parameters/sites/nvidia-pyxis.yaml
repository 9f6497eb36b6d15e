# A SLURM cluster of NVIDIA nodes with Pyxis, which starts each task in an enroot container.
# Every name and path here is an example. See the script with `leverbook launch ... --dry-run`.
partition: gpu
account: my-project
time: 00:30:00
sbatch_flags: [--exclusive, --mem=0]

gpus_per_node: 8
cpus_per_rank: 14

paths:                        # mounted in the container; a workload can write {data}
  data: /shared/data

container:
  runtime: pyxis              # or enroot, on a cluster without the plugin
  image: /shared/images/pytorch.sqsh # or, imported for every run, "nvcr.io#nvidia/pytorch:25.06-py3"
  flags: [--no-container-mount-home]

network:                      # for jobs of several nodes
  interface: ib0
  hcas: [mlx5_0, mlx5_1]
