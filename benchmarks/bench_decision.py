"""How often the optimizer is wrong, by seeded simulation. An argument is another seed."""

import sys

from measure import ROOT, print_table

sys.path.insert(0, str(ROOT / "tests"))
from support.simulated import campaign_rates, rule_rates

TRIALS, CAMPAIGNS = 20_000, 1_000
RULE_TARGETS = [
    (0, 0.01, "at most 3.5%"),
    (0, 0.03, "at most 3.5%"),
    (0, 0.10, "at most 3.5%"),
    (0.10, 0.03, "at least 95%, in 5.5 pairs"),
    (0.03, 0.01, "at least 90%"),
    (-0.10, 0.03, "never, in 4 pairs"),
]


def main(seed: int) -> None:
    rows = []
    for effect, spread, target in RULE_TARGETS:
        accepted, pairs = rule_rates(effect, spread, TRIALS, seed)
        name = f"{effect:+.0%}" if effect else "none"
        rows.append([name, f"{spread:.0%}", f"{accepted:.1%}", f"{pairs:.1f}", target])
    print_table(["True effect", "Spread", "Accepted", "Mean pairs", "Target"], rows)
    print()
    rows = []
    for speedup, spread in [(None, 0.03), (None, 0.1), (1.1, 0.03), (1.3, 0.03), (2, 0.1)]:
        rates = campaign_rates(speedup, spread, CAMPAIGNS, seed)
        rows.append(
            [
                f"{speedup - 1:+.0%}" if speedup else "none",
                f"{spread:.0%}",
                f"{rates.kept_useless:.1%}",
                "at most 5%" if speedup else "at most 2%",
                f"{rates.found:.0%}" if speedup else "",
                f"{rates.covered:.0%}" if speedup else "",
            ]
        )
    header = ["Real lever", "Spread", "Keeps a useless one", "Target", "Finds it", "Interval holds"]
    print_table(header, rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
