"""How near the best a search ends, and how often a useless one claims a gain, by simulation."""

import sys

from measure import ROOT, print_table

sys.path.insert(0, str(ROOT / "tests"))
from support.simulated import SURFACES, search_rates, useless_search_rate

CAMPAIGNS, SPREAD = 20, 0.01
USELESS = [
    ("4 × 4, run whole", {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3]}, 500),
    ("8 × 8, sampled", {"a": {"low": 0, "high": 7}, "b": {"low": 0, "high": 7}}, 150),
]


def main() -> None:
    rows = []
    for name in SURFACES:
        rates = search_rates(name, SPREAD, CAMPAIGNS)
        runs = [f"{rates.screening_runs:.0f}", f"{rates.all_runs:.0f}"]
        rows.append(
            [name, rates.grid, *runs, f"{rates.near_best:.0%}", f"{rates.mean_shortfall:.1%}"]
        )
    header = ["Surface", "Grid", "Screening runs", "All runs", "Within 3%", "Mean shortfall"]
    print_table(header, [list(map(str, row)) for row in rows])
    print()
    rows = [
        [name, f"{spread:.0%}", str(count), f"{useless_search_rate(search, spread, count):.1%}"]
        for name, search, count in USELESS
        for spread in (0.03, 0.1)
    ]
    print_table(["Useless search", "Spread", "Campaigns", "Claims a gain"], rows)


if __name__ == "__main__":
    main()
