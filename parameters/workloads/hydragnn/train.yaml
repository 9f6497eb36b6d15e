# HydraGNN's multi-dataset foundation model on MI355X. docs/hydragnn.md is the runbook.
#   leverbook launch train.yaml --site ../../sites/mi355x-ionic.yaml
command: >-
  python3 train.py --data {datasets} --work {run_dir} --batch {batch} --batches {batches}
  --neighbours {neighbours} --profile-epoch {profile_epoch}
  --multi --everyone --multi_model_list={models} --precision={precision} --num_epoch={epochs}
  --startfrom=none
nodes: 2
ranks_per_node: 8
time: 00:45:00
device: gpu

settings:
  models: ANI1x,Alexandria  # each is NAME-v2.bp in the site's `datasets`
  neighbours: 13.7353       # AMD's mean for those two; 0 has HydraGNN count, which is slow
  batch: 400
  batches: 50               # in an epoch
  epochs: 3
  profile_epoch: 2          # from 0; the last, so that the steps before it are undisturbed
  precision: fp64
  workers: 8

env:
  HYDRAGNN_MAX_NUM_BATCH: "{batches}"
  HYDRAGNN_NUM_WORKERS: "{workers}"
  HYDRAGNN_PERSISTENT_WORKERS: 1       # read by our patch
  HYDRAGNN_VALTEST: 0                  # 1 adds validation, and the loss lines of the log
  HYDRAGNN_TRACE_LEVEL: 0              # 1 adds syncs and three barriers to every step
  HYDRAGNN_AGGR_BACKEND: mpi
  HYDRAGNN_USE_VARIABLE_GRAPH_SIZE: 1  # skips a scan of the data
  HYDRAGNN_USE_FSDP: 0

samples_per_step: "{batch}"
steps_per_epoch: "{batches}"
warmup_steps: 50            # the first epoch, which starts the workers and picks kernels
traces: "{run_dir}/logs/gfm/*.pt.trace.json*" # HydraGNN's own profiler writes these
levers: hydragnn-mi355x
