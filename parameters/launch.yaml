# leverbook launch -f parameters/launch.yaml
# Paths are read from the folder that you run this in.
workload: parameters/workloads/ddp/workload.yaml
# site: site.yaml        # leave out to run on this machine
# exclude: node[03,07]   # or the exclude.txt of `leverbook fingerprint --health`
profile: true            # false times the steps and takes no trace
dry_run: false           # true prints the batch script and submits nothing
