# leverbook analyze -f parameters/analyze.yaml
# Every key is optional, and a flag on the command line overrides it.

# A trace, a folder with one per rank, or a run folder. Without it: the synthetic sample.
# path: traces/

# Parts of kernel names that also mean communication, in any case.
comm_kernels: []

# Peaks, for a GPU that the trace does not name...
# gpu: MI300X
# ...or that is not listed in gpus.yaml. Give both.
# peak_tflops: 125
# peak_tb_per_s: 0.9

# Where the ranks are read: local, slurm, or a Dask scheduler's address.
executor: local
# workers: 8
# slurm: {queue: cpu, account: my-project, walltime: "00:20:00", memory: 4GiB}
