# What the audit looks at, and what each maker's BIOS calls it. What a knob should be is in
# profiles/. Names and values match whole, ignoring case, spaces and punctuation.
#   bios      attribute names, or display names from the attribute registry; the first found is used
#   values    each value that profiles use, with its synonyms
#   controls  attributes that, when Auto, make the BIOS ignore this one
#   needs     amd_cpu, intel_cpu, amd_gpu or mi300_gpu (MI300 and MI350 series); else not applicable
# The Dell and HPE names of the first seven knobs are checked against dumps of EPYC servers, except
# DfCState. The Supermicro, Lenovo and AMI names for EPYC come from third-party scripts.
format: 1
knobs:
  boost:
    label: Boost
    bios: [ProcTurboMode, ProcAMDBoost, ProcTurbo, CorePerformanceBoost, CbsCmnCpuCpb, TurboMode,
           Processors_CorePerformanceBoost, Processors_TurboMode]
    values: &switch
      "on": [Enabled, Enable, ForceEnabled, "True", "1"]
      "off": [Disabled, Disable, "False", "0"]
    remedy: Enable core performance boost in the BIOS, and write 1 to cpufreq/boost in sysfs.
  power_profile:
    label: Power profile
    # Dell has a WorkloadProfile too, with another meaning, so its SysProfile comes first.
    bios: [SysProfile, WorkloadProfile, PowerProfileSelection, CbsCmnPowerProfileSelection,
           OperatingModes_ChooseOperatingMode]
    values:
      performance: [PerfOptimized, HighPerformanceCompute(HPC), HighPerformanceMode,
                    HighPerformance, MaximumPerformance, Virtualization-MaxPerformance,
                    GeneralPeakFrequencyCompute, GeneralThroughputCompute, LowLatency]
      efficiency: [PerfPerWattOptimizedOs, PerfPerWattOptimizedDapc, GeneralPowerEfficientCompute,
                   Virtualization-PowerEfficient, EfficiencyMode, MaximumEfficiency, MinimalPower,
                   Efficiency_FavorPerformance, Efficiency_FavorPower]
    remedy: Choose the performance profile in the BIOS.
  apbdis:
    label: APBDIS
    needs: amd_cpu
    # HPE has no APBDIS, and fixes the fabric's P-state in its place.
    bios: [ApbDis, CbsCmnApbdis, AlgorithmPerformanceBoostDisable, InfinityFabricPstate]
    values:
      "1": [Enabled, Enable, P0]
      "0": [Disabled, Disable]
      1 at a slow P-state: [P1, P2, P3]
    remedy: Set APBDIS to 1 and the fabric's P-state to P0 in the BIOS.
  df_cstates:
    label: DF C-states
    needs: amd_cpu
    bios: [DfCState, DataFabricCStateEnable, DFCstates, CbsCmnGnbSmuDfCstatesRs,
           CbsCmnGnbSmuDfCstates, Processors_DFC_States]
    values: *switch
    remedy: Disable data fabric C-states in the BIOS.
  determinism:
    label: Determinism
    needs: amd_cpu
    bios: [DeterminismSlider, PerformanceDeterminism, DeterminismEnable, CbsCmnDeterminismSlider,
           Processors_DeterminismSlider]
    controls: [DeterminismControl, CbsCmnDeterminismCtl]
    values:
      power: [PowerDeterminism, PowerDeterministic]
      performance: [PerformanceDeterminism, PerformanceDeterministic]
    remedy: Set determinism control to Manual and determinism to Power in the BIOS.
  smt:
    label: SMT
    bios: [LogicalProc, ProcSMT, ProcHyperthreading, SMTControl, CbsCpuSmtCtrl, Processors_SMTMode,
           Processors_HyperThreading, Hyper_Threading_ALL]
    values: *switch
    remedy: Change SMT in the BIOS, or through /sys/devices/system/cpu/smt/control.
  nps:
    label: NUMA nodes per socket
    needs: amd_cpu
    bios: [NumaNodesPerSocket, NumaMemoryDomainsPerSocket, CbsDfCmnDramNps,
           Memory_NUMANodesperSocket]
    values:
      "0": [NPS0]
      "1": [NPS1, OneMemoryDomainPerSocket]
      "2": [NPS2, TwoMemoryDomainsPerSocket]
      "4": [NPS4, FourMemoryDomainsPerSocket]
    remedy: Set NUMA nodes per socket in the BIOS.
  l3_as_numa:
    label: L3 cache as NUMA node
    needs: amd_cpu
    bios: [CcxAsNumaDomain, LastLevelCacheAsNUMANode, ACPISRATL3CacheAsNUMADomain]
    values: *switch
    remedy: Change whether each L3 cache is a NUMA domain in the BIOS.
  governor:
    label: Governor
    remedy: Run `cpupower frequency-set -g performance`.
  clock:
    label: Clock under load
  deep_idle:
    label: Idle states past C1
    values: *switch
    remedy: Run `cpupower idle-set -d 2`, or boot with processor.max_cstate=0.
  numa_balancing:
    label: NUMA balancing
    values: *switch
    remedy: Run `sysctl kernel.numa_balancing=0`.
  huge_pages:
    label: Transparent huge pages
    remedy: Boot with transparent_hugepage=always.
  iommu:
    label: IOMMU mode
    values: {pt: [], "off": []}
    remedy: Boot with iommu=pt; on an MI300A, with amd_iommu=off.
  intel_iommu:
    label: intel_iommu
    needs: intel_cpu
    remedy: Boot with intel_iommu=on.
  pci_realloc:
    label: PCI reallocation
    needs: amd_gpu
    remedy: Boot with pci=realloc=off.
  pci_bfsort:
    label: Breadth-first PCI order
    needs: amd_gpu
    values: *switch
    remedy: Boot with pci=bfsort.
  pcie_aspm:
    label: PCIe power saving (ASPM)
    bios: [PcieAspmL1, PCIeASPMSupport_Global, Power_ASPM]
    values: *switch
    remedy: Disable ASPM in the BIOS, and boot with pcie_aspm=off.
  gpu_link:
    label: GPU PCIe link
    needs: mi300_gpu
    remedy: Reseat the card, and check the slot's link settings in the BIOS.
  hip_force_dev_kernarg:
    label: HIP device kernargs
    needs: amd_gpu
    remedy: Export HIP_FORCE_DEV_KERNARG=1 in jobs.
  hsa_override_cpu_affinity_debug:
    label: HSA affinity override
    needs: amd_gpu
    remedy: Export HSA_OVERRIDE_CPU_AFFINITY_DEBUG=0 in jobs.
