# A usual MI355X node, with one 400 Gb/s NIC for each GPU.
gpu: MI355X
gpus_per_node: 8
topology: mesh
nics_per_node: 8
nic_gb_per_s: 50
