# leverbook postmortem -f parameters/postmortem.yaml

# A run folder, a log, a flight-recorder dump, a memory snapshot, or a folder of them.
path: outputs/failed-run

# A run that was cancelled or ran out of time counts as hung if its ranks had by then waited
# this many seconds in one collective.
stuck_s: 60

# A change to memory is listed if it frees at least this share of the peak.
least_saving: 0.03
