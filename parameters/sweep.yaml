# leverbook sweep -f parameters/sweep.yaml
# As it stands this is a dry run: it reads the card, shows the plan and changes nothing.
dry_run: true

gpu: 0                       # its number in the current `amd-smi list`
modes: [SPX, DPX, QPX, CPX]  # leave out for all that the card offers
sudo: false                  # true sets modes through `sudo -n amd-smi`

# Runs on every partition at once, with no shell. This script of yours would start a server on
# {port}, load it, and save the benchmark's JSON in {output_dir}.
benchmark_command: bash serve_and_measure.sh {port} {output_dir}
repeats: 3
timeout: 1800                # seconds for one run

# A mode is skipped if its partitions cannot hold 2 x 20.7 GiB.
streams_per_partition: 2
per_stream_gib: 20.7

# Choose only among the modes whose slowest partition stays within this mean latency.
max_latency_ms: 4000

# For a benchmark that only prints its figures:
# throughput_pattern: 'images/s: (\S+)'
# latency_pattern: 'latency: (\S+) ms'
