# A node like those of Frontier and LUMI: four modules, so eight devices. A die has about
# three links to other modules, and not one to each peer.
gpu: MI250X
gpus_per_node: 8
topology: mesh
link_gb_per_s: 21.4
nics_per_node: 4
nic_gb_per_s: 25
