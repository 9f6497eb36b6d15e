# leverbook compare -f parameters/compare.yaml

# Each is a trace, a folder with one per rank, or a run folder.
before: outputs/baseline
after: outputs/more-workers

# As in analyze.yaml.
comm_kernels: []
executor: local
