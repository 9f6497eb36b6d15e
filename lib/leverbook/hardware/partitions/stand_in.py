"""A simulated node of eight MI355X cards: `stand_in.py STATE amd-smi|rocminfo|benchmark ...`.

The state is one JSON file. The output has the shapes of the real tools, and their two orders:
amd-smi sorts by PCI address, while HSA puts whole cards before partitions. This file runs as a
script and imports little, since a sweep starts it a few hundred times.
"""

from __future__ import annotations

import json
import os
import sys
import time

State = dict
Device = dict

MI355X_NODE: State = {
    "name": "AMD Instinct MI355X",
    "arch": "gfx950",
    "chip_id": 0x75A3,
    "compute_units": 256,
    "memory_kib": 301973504,
    "memory_mode": "NPS1",
    "profiles": {"SPX": 1, "DPX": 2, "QPX": 4, "CPX": 8},
    "cards": {f"0000:{bus}5:00": "SPX" for bus in "016789ef"},
}
# Invented, to give the report something to show: throughput by partition count, and watts.
_GAIN = {1: 1.0, 2: 1.14, 4: 1.22, 8: 1.16}
_POWER_W = {1: 1010, 2: 1090, 4: 1210, 8: 1240}


def devices(state: State) -> list[Device]:
    """Return every card or partition in amd-smi's order, each with its place in HSA's."""
    found = [
        {"card": card, "mode": mode, "partition": number, "count": state["profiles"][mode]}
        for card, mode in sorted(state["cards"].items())
        for number in range(state["profiles"][mode])
    ]
    for index, device in enumerate(found):
        device |= {"gpu": index, "bdf": f"{device['card']}.{device['partition']}"}
        device["compute_units"] = state["compute_units"] // device["count"]
    for index, device in enumerate(sorted(found, key=lambda device: device["count"] > 1)):
        device |= {"hsa": index, "node": index + 1}
    return found


def amd_smi(state: State, arguments: list[str]) -> object:
    """Answer as ROCm 7 does. A set changes `state`."""
    chosen = devices(state)
    if "-g" in arguments:
        target = arguments[arguments.index("-g") + 1]
        chosen = [device for device in chosen if target in (str(device["gpu"]), device["bdf"])]
    match arguments:
        case ["list" | "process" as command, *_]:
            return [{"gpu": d["gpu"], **_sections(state, d)[command]} for d in chosen]
        case ["static" | "metric" as command, *_]:
            return {"gpu_data": [{"gpu": d["gpu"], **_sections(state, d)[command]} for d in chosen]}
        case ["partition", "-c", *_]:
            return {"current_partition": [_sections(state, d)["partition"] for d in chosen]}
        case ["partition", "-a", *_]:
            return {"partition_profiles": _profiles(state, chosen[0]), "partition_resources": []}
        case ["set", *_, mode] if mode in state["profiles"] and not chosen[0]["partition"]:
            state["cards"][chosen[0]["card"]] = mode
            return f"ACCELERATOR_PARTITION: Successfully set accelerator partition to {mode}"
    return {"error": "2 | AMDSMI_STATUS_NOT_SUPPORTED - Feature not supported", "code": 2}


def _sections(state: State, device: Device) -> dict[str, dict]:
    """Return what each command says of a device. Only partition 0 has the mode and the power."""
    is_first, number = device["partition"] == 0, device["partition"]
    mode, memory_mode = (device["mode"], state["memory_mode"]) if is_first else ("N/A", "N/A")
    watts = {"value": _POWER_W.get(device["count"], 550), "unit": "W"}
    return {
        "list": {"bdf": device["bdf"], "node_id": device["node"], "partition_id": number},
        "process": {"process_list": [{"process_info": "No running processes detected"}]},
        "metric": {"power": {"socket_power": watts if is_first else "N/A"}},
        "static": {
            "asic": {
                "market_name": state["name"],
                "device_id": hex(state["chip_id"]),
                "num_compute_units": device["compute_units"],
                "target_graphics_version": state["arch"],
            },
            "bus": {"bdf": device["bdf"]},
            "vram": {
                "size": {"value": state["memory_kib"] // 1024 // device["count"], "unit": "MB"}
            },
            "partition": {
                "accelerator_partition": mode,
                "memory_partition": memory_mode,
                "partition_id": number,
            },
        },
        "partition": {
            "gpu_id": device["gpu"],
            "memory": memory_mode,
            "accelerator_type": mode,
            "partition_id": str(number),
        },
    }


def _profiles(state: State, device: Device) -> list[dict]:
    rows = []
    for index, (mode, count) in enumerate(state["profiles"].items()):
        row = {
            "gpu_id": "" if index else device["gpu"],
            "profile_index": index,
            "memory_partition_caps": "NPS1,NPS2" if count > 1 else "NPS1",
            "accelerator_type": mode + "*" * (mode == device["mode"]),
            "num_partitions": count,
        }
        rows += [row | {"resource_type": "XCC"}, dict.fromkeys(row, "") | {"resource_type": "DMA"}]
    return rows


def rocminfo(state: State, shown: list[Device]) -> str:
    agents = [("Simulated CPU", "Simulated CPU", "CPU", 0, 0, 0, 32, 2**30)]
    for device in sorted(shown, key=lambda device: device["hsa"]):
        _, bus, slot = (int(part, 16) for part in device["card"].split(":"))
        place = (bus << 8 | slot << 3 | device["partition"], device["node"])
        size = (device["compute_units"], state["memory_kib"] // device["count"])
        agents.append((state["arch"], state["name"], "GPU", state["chip_id"], *place, *size))
    return "\x1b[37mROCk module is loaded\x1b[0m\n" + "".join(
        f"*******\nAgent {number}\n*******\n"
        f"  Name:                    {arch}\n"
        f"  Marketing Name:          {name}\n"
        f"  Device Type:             {kind}\n"
        f"  Chip ID:                 {chip}({chip:#x})\n"
        f"  BDFID:                   {bdfid}\n"
        f"  Internal Node ID:        {node}\n"
        f"  Compute Unit:            {units}\n"
        "  Pool Info:\n    Pool 1\n"
        "      Segment:                 GLOBAL; FLAGS: COARSE GRAINED\n"
        f"      Size:                    {kib}({kib:#x}) KB\n"
        for number, (arch, name, kind, chip, bdfid, node, units, kib) in enumerate(agents, 1)
    )


def benchmark(state: State, folder: str) -> None:
    """Write a result in vLLM's form for whichever device the mask selects."""
    device = next(d for d in devices(state) if str(d["hsa"]) == os.environ["ROCR_VISIBLE_DEVICES"])
    from random import Random

    noise = Random("/".join(folder.split("/")[-3:])).gauss(1, 0.008)
    rate = 10 * device["compute_units"] * _GAIN[device["count"]] * noise
    time.sleep(0.3)
    with open(os.path.join(folder, "result.json"), "w") as file:
        json.dump({"output_throughput": rate, "mean_e2el_ms": 2_560_000 / rate}, file)


def save(state: State, path: str) -> None:
    with open(f"{path}.new", "w") as file:
        json.dump(state, file)
    os.replace(f"{path}.new", path)


def main(path: str, tool: str, *arguments: str) -> None:
    with open(path) as file:
        state = json.load(file)
    if tool == "benchmark":
        benchmark(state, arguments[0])
    elif tool == "rocminfo":
        print(rocminfo(state, devices(state)))
    else:
        answer = amd_smi(state, list(arguments))
        if arguments[0] == "set":
            save(state, path)
        print(answer if isinstance(answer, str) else json.dumps(answer, indent=4))


if __name__ == "__main__":
    main(*sys.argv[1:])
