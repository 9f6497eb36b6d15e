# A simulated loop that needs no PyTorch. It has no optimizer to watch, so its log is read.
command: "{python} simulate.py --workers {workers} --batch {batch} --steps 12"
profile: false
settings: {workers: 0, batch: 16}
samples_per_step: "{batch}"
log_pattern: 'step (?P<step>\d+) \| loss (?P<loss>\S+) \| (?P<step_time_ms>\S+) ms'
levers:
  - id: workers_4
    settings: {workers: 4}
    helps: [dataloader]
  - id: tracked
    env: {COMET_API_KEY: planted-comet-key-0123}
