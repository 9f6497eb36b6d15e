# Four cards on one Infinity Fabric bridge.
gpu: MI210
gpus_per_node: 4
topology: mesh
nics_per_node: 1
nic_gb_per_s: 25
