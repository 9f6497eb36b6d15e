# leverbook scaling -f parameters/scaling.yaml
# Paths are read from the folder that you run this in.
workload: parameters/workloads/demo/workload.yaml
# site: site.yaml   # leave out, and the ranks of every "node" share this machine
nodes: [1, 2, 4]
divide: batch       # halve each rank's batch as the nodes double; leave out for weak scaling
