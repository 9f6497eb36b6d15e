# Energies and forces of random structures, from a model that train.yaml made.
command: >-
  python3 infer.py --logdir {model} --batch {batch} --batches {batches} --precision={precision}
time: 00:15:00
device: gpu

settings:
  # RUN/work/logs/gfm of a training run, copied to where the container sees it.
  model: "{datasets}/models/gfm"
  batch: 256
  batches: 40
  precision: fp64

samples_per_step: "{batch}"
# There is no optimizer to watch, so the pace is read from the log.
log_pattern: 'batch (?P<step>\d+) took (?P<step_time_s>\S+) s'
