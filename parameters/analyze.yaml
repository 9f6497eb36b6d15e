# leverbook analyze -f parameters/analyze.yaml
# Every key is optional, and a flag on the command line overrides it.

# A trace, a folder with one per rank, or a run folder. Without it: the synthetic sample.
# path: traces/

# A server's address, an Omnistat database, an export or SMI logs. A run folder has its own.
# telemetry: http://localhost:9090
# job: "4242"

# The training window, where no run folder gives it: seconds since the job began, two dates with
# times, or one Omnistat marker. With the samples trained on in it, energy per sample is known.
# window: [120, 350]
# samples: 960000

# Added to the telemetry's times: -7200 for a log written in UTC+2.
# clock_offset_s: -7200
# How hardware counters were sampled, if it cannot be inferred from their values.
# counter_mode: periodic

# Parts of kernel names that also mean communication, in any case.
comm_kernels: []

# Peaks, for a GPU that the trace does not name...
# gpu: MI300X
# ...or that is not listed in gpus.yaml. Give both.
# peak_tflops: 125
# peak_tb_per_s: 0.9

# FLOP and byte models of your own ops.
# op_models: my_ops.yaml

# Your own what-ifs: part of a kernel's, op's or module's name, and a speed-up.
# faster: {flash: 2}

# Advice is given if its pattern takes min_stake_share of a step, and it saves min_saving_share.
# min_stake_share: 0.03
# min_saving_share: 0.01
# A kernel is slow below this part of its attainable roofline.
# slow_below: 0.6
# A run is healthy when no finding reaches healthy_below, and min_modelled_share of its kernel
# time has a model.
# healthy_below: 0.05
# min_modelled_share: 0.5

# Where the ranks are read: local, slurm, or a Dask scheduler's address.
executor: local
# workers: 8
# slurm: {queue: cpu, account: my-project, walltime: "00:20:00", memory: 4GiB}
