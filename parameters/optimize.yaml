# leverbook optimize -f parameters/optimize.yaml
# Paths are from the working directory. Every value except the workload is the default.
workload: parameters/workloads/ddp/workload.yaml
command: # or else a command, as you would type it
site: # a site file; this machine if empty
levers: [] # more catalogs, such as an earlier campaign's learned.yaml
exclude: [] # nodes to avoid: host lists, or files of them
allow_changes: false # true lets the runs write in the workload's folder

# What counts as a gain. These cannot change once a campaign has begun.
metric: samples_per_s # or step_time_s, or energy_per_sample_j
min_gain: 0.02
max_pairs: 8
loss_tolerance: 0.1

# When to stop. These can be raised, and the campaign goes on.
max_iterations: 20
max_node_hours:
patience: 6
search_runs: # the screening runs of a search; a third of its grid if empty
try_all: false # true also tries the levers that the profile predicts no gain for

adviser: # an LLM that chooses among the levers, as provider/model; none if empty
