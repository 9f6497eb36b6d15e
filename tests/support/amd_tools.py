"""The executables of `amd_node.StandInNode`: the shipped stand-in, plus the faults of real nodes.

Its arguments are `STATE amd-smi|rocminfo|sudo|benchmark ...`. The state's keys say what goes
wrong; each is read below.
"""

import json
import os
import sys
import time

sys.path.append(os.path.join(os.path.dirname(__file__), "../../lib/leverbook/hardware/partitions"))
import stand_in

STATE, TOOL, *ARGUMENTS = sys.argv[1:]
FOLDER = os.path.dirname(STATE)
STATUSES = {"NO_PERM": 10, "BUSY": 30, "SETTING_UNAVAILABLE": 55, "NOT_SUPPORTED": 2}


def log(name, entry):
    with open(f"{FOLDER}/{name}.jsonl", "a") as file:
        file.write(json.dumps(entry) + "\n")


def entries(name):
    try:
        with open(f"{FOLDER}/{name}.jsonl") as file:
            return [json.loads(line) for line in file]
    except FileNotFoundError:
        return []


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def holders(state, device):
    """Return the pids on a device: other people's, and benchmarks that are still running."""
    ours = [start["pid"] for start in entries("starts") if start["bdf"] == device["bdf"]]
    return state.get("busy", {}).get(device["bdf"], []) + list(filter(is_alive, ours))


def set_mode(state):
    mode, target = ARGUMENTS[-1], ARGUMENTS[ARGUMENTS.index("-g") + 1]
    devices = stand_in.devices(state)
    card = next(d["card"] for d in devices if target in (str(d["gpu"]), d["bdf"]))
    records = os.path.join(os.environ["XDG_STATE_HOME"], "leverbook", "cards", os.uname().nodename)
    running = [start["pid"] for start in entries("starts") if is_alive(start["pid"])]
    on_disk = os.listdir(records) if os.path.isdir(records) else []
    log("sets", {"card": card, "mode": mode, "running": running, "records": on_disk})
    if state.get("prompt") and sys.stdin.readline().strip() != "Y":
        return "Confirmation not given. Exiting without setting value"
    time.sleep(state.get("set_seconds", 0))
    outcomes = state.get("set", {}).get(mode, [])
    outcome = outcomes.pop(0) if len(outcomes) > 1 else next(iter(outcomes), "OK")
    if state.get("needs_root") and not os.environ.get("STAND_IN_ROOT"):
        outcome = "NO_PERM"
    if outcome == "OK":
        state["stale"] = {"cards": dict(state["cards"]), "reads": state.get("stale_reads", 0)}
        answer = stand_in.amd_smi(state, ARGUMENTS)
    elif outcome == "STAGED":
        answer = f"ACCELERATOR_PARTITION: Successfully set accelerator partition to {mode}"
    elif outcome not in STATUSES:
        answer = outcome
    else:
        answer = f"Error code:\n{STATUSES[outcome]} | AMDSMI_STATUS_{outcome} - refused"
    stand_in.save(state, STATE)
    return answer


def amd_smi(state):
    command, release = ARGUMENTS[0], state.get("release", 7)
    if command == "set":
        return set_mode(state)
    if command in state.get("replies", {}):
        return state["replies"][command]
    answer = stand_in.amd_smi(state, ARGUMENTS)
    if command == "partition" and release < 6.3:
        sys.exit("Command 'partition' is invalid. Run '--help' for more info.")
    if "-a" in ARGUMENTS and state.get("needs_root") and not os.environ.get("STAND_IN_ROOT"):
        rows = answer["partition_profiles"]
        answer["partition_profiles"] = [dict.fromkeys(row, "N/A") for row in rows]
    if command == "process":
        for row, device in zip(answer, stand_in.devices(state), strict=True):
            listed = [{"process_info": {"name": "job", "pid": p}} for p in holders(state, device)]
            row["process_list"] = listed or row["process_list"]
    if release < 7 and "gpu_data" in answer:
        answer = answer["gpu_data"]
    if release < 6.3:
        for row in answer:
            row.pop("node_id", None)
            if "asic" in row:
                mode = stand_in.devices(state)[row["gpu"]]["mode"]
                row["partition"] = {"compute_partition": mode, "memory_partition": "NPS1"}
                row["vram"]["size"]["value"] = state["memory_kib"] // 1024
    text = json.dumps(answer, indent=4)
    return f"WARNING: [not in group] render\n{text}\nLegend:\n* = Current" if release < 7 else text


def rocminfo(state):
    if state.get("failed_reads"):
        stand_in.save(state | {"failed_reads": state["failed_reads"] - 1}, STATE)
        sys.exit("hsa api call failure")
    if state.get("stale", {}).get("reads"):
        state["stale"]["reads"] -= 1
        stand_in.save(state, STATE)
        state["cards"] = state["stale"]["cards"]
    shown = [d for d in stand_in.devices(state) if d["bdf"] not in state.get("hidden", [])]
    if mask := os.environ.get("ROCR_VISIBLE_DEVICES"):
        shown = [device for device in shown if str(device["hsa"]) in mask.split(",")]
    return stand_in.rocminfo(state, shown)


def benchmark(state):
    """A load in proportion to compute units, which needs all partitions to be running at once."""
    folder, mode = ARGUMENTS[0], os.environ["LEVERBOOK_PARTITION_MODE"]
    hsa = int(os.environ["ROCR_VISIBLE_DEVICES"])
    device = next(device for device in stand_in.devices(state) if device["hsa"] == hsa)
    run = os.path.dirname(folder)
    action = state.get("benchmark", {}).get(f"{mode}/{device['partition']}")
    action = action or state.get("benchmark", {}).get(mode)
    if action == "detach" and not os.fork():
        os.setsid()
        action = "hang"
    if action == "stubborn":
        import signal

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    seen = {k: v for k, v in os.environ.items() if "VISIBLE" in k or "LEVERBOOK_PARTITION" in k}
    log("starts", device | {"pid": os.getpid(), "run": run, "env": seen, "arguments": ARGUMENTS})
    expected = device["count"] * (2 if action == "detach" else 1)
    while sum(start["run"] == run for start in entries("starts")) < expected:
        time.sleep(0.02)
    while sum("metric" in call for call in entries("calls")) < state.get("power_samples", 0):
        time.sleep(0.05)
    if action == "scrubbed":
        os.execve("/bin/sleep", ["sleep", "300"], {})
    if action in ("hang", "stubborn"):
        time.sleep(300)
    if action == "repartition":
        state["cards"]["0000:f5:00"] = "DPX"
        stand_in.save(state, STATE)
    if action != "silent":
        rate = 10 * device["compute_units"] * state.get("gain", {}).get(mode, 1)
        with open(f"{folder}/result.json", "w") as file:
            json.dump({"output_throughput": rate, "mean_e2el_ms": 1000 * device["count"]}, file)
    if action == "fail":
        sys.exit("HIP out of memory <b>")


with open(STATE) as state_file:
    node = json.load(state_file)
log("calls", [TOOL, *ARGUMENTS])
if TOOL == "sudo":
    assert ARGUMENTS[0] == "-n"
    if node.get("password"):
        sys.exit("sudo: a password is required")
    os.execve(ARGUMENTS[1], ARGUMENTS[1:], os.environ | {"STAND_IN_ROOT": "1"})
print({"amd-smi": amd_smi, "rocminfo": rocminfo, "benchmark": benchmark}[TOOL](node) or "")
