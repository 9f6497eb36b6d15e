# leverbook fingerprint -f parameters/fingerprint.yaml
# Each key is also a flag, except peer_tolerance. Paths are from the working directory.

# site: my-cluster.yaml      # without a site, this machine
# nodes: node[01-04]         # or a count; by default the partition's idle nodes, up to 16

health: true
peer_tolerance: 0.15         # how far behind its peers a NUMA node or a GPU may be

audit: true
profile: os                  # instinct and mi300a, or the path of your own

# The BIOS is read only if you say where. The password is never a parameter: set BMC_PASSWORD.
# bmc_host: "{host}-bmc"
# bmc_user: auditor
# ca_cert: bmc-authority.pem
