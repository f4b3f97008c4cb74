"""GPT-2 is adapted to a text, and pruned to 6 layers: distilled, or fine-tuned alone.

--data is the validation part of WikiText-2 as plain text (Salesforce/wikitext on the Hugging Face
hub). Its start trains, and its end, which has other articles, validates and tests.
"""

from pathlib import Path

from experiments.comparing import USUAL, Run, parser, results, table

PLAIN = "losses.logits.loss.temperature=1", "losses.logits.mask='labels:next'"
RUNS = USUAL | {"kd": Run(["losses=kd", *PLAIN, "losses.labels.loss.shift=1"], "Plain KD")}
HELD_OUT = 20_000

if __name__ == "__main__":
    arguments = parser("gpt2", seeds=1)
    arguments.add_argument("--characters", type=int, default=150_000, help="how many train")
    options = arguments.parse_args()
    text = Path(options.data).read_text("utf-8")
    if len(text) < options.characters + 3 * HELD_OUT:
        arguments.error(f"{options.data} is too short to hold {3 * HELD_OUT:,} characters out.")
    parts = {
        "train": text[: options.characters],
        "validation": text[-3 * HELD_OUT : -2 * HELD_OUT],
        "test": text[-2 * HELD_OUT :],
    }
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        (options.folder / f"{name}.txt").write_text(part, "utf-8")
    shared = ["experiment=gpt2_pruned", *(f"data.{x}='{options.folder}/{x}.txt'" for x in parts)]
    print(*table(results(options, "gpt2", shared, RUNS), "perplexity"), sep="\n")
