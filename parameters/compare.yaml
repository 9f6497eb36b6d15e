# leverbook compare -f parameters/compare.yaml

# Each is a recording from any profiler, a folder with one per rank, or a run folder.
before: outputs/baseline
after: outputs/more-workers

# Exit with 1 if a step is more than 5% slower, beyond its noise.
fail_above: 5

# As in analyze.yaml.
comm_kernels: []
executor: local
