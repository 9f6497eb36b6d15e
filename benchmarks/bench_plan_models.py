"""Compare the planner's parameter counts with Transformers', for every causal language model.

With --write, first store each family's defaults in planning/family_defaults.json.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from measure import print_table

from leverbook.planning import families, hf_layers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import transformers_oracle as oracle


def defaults_of(family, keys_read):
    config = oracle.config_of(family)
    if config.model_type != family and family != "gpt-sw3":
        return {"text_model_type": config.model_type}
    values = {
        key: value
        for key, value in oracle.class_defaults(config).items()
        if key in keys_read and value is not None
    }
    if family == "dbrx":
        values |= {"kv_n_heads": 1, "ffn_hidden_size": 3584, "moe_num_experts": 4, "moe_top_k": 1}
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or []
    if letters := "".join(hf_layers.MIXING_NAMES.get(kind, "") for kind in kinds):
        repeats = (letters[:n] for n in range(1, len(letters) + 1))
        values["usual_token_mixing"] = next(
            unit for unit in repeats if (unit * len(letters)).startswith(letters)
        )
    if dense := (getattr(config, "mlp_layer_types", None) or []).count("dense"):
        values["usual_dense_layers"] = dense
    if listed := getattr(config, "mlp_only_layers", None):
        values["mlp_only_layers"] = listed
    return values


def write_defaults():
    import transformers

    readers = ("huggingface.py", "hf_layers.py")
    source = "".join(families.DEFAULTS_FILE.with_name(name).read_text() for name in readers)
    keys_read, found = set(re.findall(r'"(\w+)"', source)), {}
    names = [name for name in oracle.causal_families() if name not in families.REFUSED]
    for family in names:
        found[family] = defaults_of(family, keys_read)
        inner = found[family].get("text_model_type")
        if inner and inner not in names and inner not in families.REFUSED:
            found[inner] = defaults_of(inner, keys_read)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found))
    version = json.dumps(transformers.__version__)
    families.DEFAULTS_FILE.write_text(
        f'{{"transformers": {version}, "families": {{\n{lines}\n}}}}\n'
    )
    families.family_defaults.cache_clear()


def main():
    if "--write" in sys.argv:
        write_defaults()
    outcomes, worst = Counter(), 0
    for family in oracle.causal_families():
        inner = families.family_defaults().get(family, {}).get("text_model_type", family)
        if reason := families.REFUSED.get(inner):
            outcomes[f"Refused: {reason}"] += 1
            continue
        errors = [oracle.error_of(family), oracle.error_of(inner, oracle.smaller(inner), True)]
        is_right = all(error is not None and abs(error) < 0.01 for error in errors)
        outcomes["Within 1%" if is_right else f"Wrong: {family}, {errors}"] += 1
        worst = max(worst, *(abs(error or 0) for error in errors))
    print_table(["Outcome", "Model types"], [[name, str(n)] for name, n in outcomes.most_common()])
    print(f"\nThe largest error is {worst:.2%}.")


if __name__ == "__main__":
    main()
