# Hosts of the MI300X to the MI355X, after AMD's system acceptance guide.
# SMT is only recorded: AMD advises turning it off unless the workload gains from it.
format: 1
extends: os
want:
  power_profile: performance
  apbdis: 1
  df_cstates: "off"
  determinism: power
  nps: [1, 2, 4]  # 1 is suggested; only 0 is ruled out
