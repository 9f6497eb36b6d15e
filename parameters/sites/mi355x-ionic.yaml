# Eight MI355X a node, with Pensando NICs (the ionic driver), set up for workloads/hydragnn.
# The settings are those that AMD's ai4science-studio reports for one such cluster. Leverbook has
# not run on that hardware. Change the partition, the paths and the device names to yours.
partition: mi355x
account: my-project
time: 00:30:00

gpus_per_node: 8
cpus_per_rank: 16
mpi: pmix                     # HydraGNN reads its data through MPI

paths:
  datasets: /shared/hydragnn/datasets   # holds ANI1x-v2.bp and the others
local_scratch: /scratch       # each node copies the overlay here; eight ranks stall on Lustre

env:
  PMIX_MCA_gds: hash
  PMIX_MCA_psec: native
  HSA_NO_SCRATCH_RECLAIM: 1
  MIOPEN_DISABLE_CACHE: 1

container:
  # From rocm/pytorch:rocm7.2.2_ubuntu24.04_py3.12_pytorch_release_2.10.0
  image: /shared/images/pytorch-rocm7.2.2.sif
  overlay: /shared/hydragnn/overlay.img # made by build_overlay.sh; always mounted read-only
  gpu: rocm
  binds:
    - /opt/ompi:/opt/ompi:ro
    # Without these two, RCCL falls back to slow sockets and says nothing.
    - /opt/rocm/lib/librccl-anp.so:/opt/rocm/lib/librccl-anp.so:ro
    - /usr/lib/x86_64-linux-gnu/libionic.so.1:/usr/lib/x86_64-linux-gnu/libionic.so.1:ro
  setup:                      # inside the container; extend paths here, since `env` replaces them
    - source /opt/venv/bin/activate
    - export PYTHONPATH=/opt/hydragnn/packages${PYTHONPATH:+:$PYTHONPATH}
    - export LD_LIBRARY_PATH=/opt/hydragnn/adios2/lib:/opt/ompi/lib:$LD_LIBRARY_PATH

network:                      # for jobs of several nodes
  interface: eno0             # the management network, not an ionic one
  hcas: [ionic_0, ionic_1, ionic_2, ionic_3, ionic_4, ionic_5, ionic_6, ionic_7]
  env:
    # MPI goes over TCP, because UCX hangs on ionic.
    OMPI_MCA_pml: ob1
    OMPI_MCA_btl: tcp,self
    MPI4PY_RC_THREADS: false
    # A second ionic cluster needed no plugin, and traffic class 104. Ask your administrator.
    NCCL_NET_PLUGIN: /opt/rocm/lib/librccl-anp.so
    NCCL_IB_TC: 96
    NCCL_IB_FIFO_TC: 192
    NCCL_IB_GID_INDEX: 1
    NCCL_IB_QPS_PER_CONNECTION: 1
    NCCL_IB_USE_INLINE: 1
    NCCL_IB_PCI_RELAXED_ORDERING: 1
    NCCL_DMABUF_ENABLE: 1
    NCCL_GDR_FLUSH_DISABLE: 1
    NCCL_GDRCOPY_ENABLE: 0
    NCCL_PXN_DISABLE: 0
    NCCL_IGNORE_CPU_AFFINITY: 1
    NCCL_DEBUG: WARN
    NET_OPTIONAL_RECV_COMPLETION: 1
    RCCL_LL128_FORCE_ENABLE: 1
    RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING: 0

# With Omnistat installed; without it the built-in sampler runs.
# telemetry:
#   collector: omnistat
#   omnistat: /shared/omnistat/bin/omnistat-usermode
