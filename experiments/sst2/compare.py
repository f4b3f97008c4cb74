"""The SST-2 DistilBERT, pruned to half its layers, and distilled into a BiLSTM.

--data is a folder with train.tsv and dev.tsv, with the columns `text` and `label`: the 6,920 and
872 whole sentences of the binary Stanford Sentiment Treebank (nlp.stanford.edu/sentiment).
"""

from experiments.comparing import ALONE, AUTO, USUAL, Run, parser, results, table

RUNS = {
    "sst2_pruned": USUAL,
    "sst2_bilstm": {
        "auto": Run([], f"{AUTO}, with reworded text"),
        "kd": Run(["losses=kd"], "Plain KD, with reworded text"),
        # Reworded text has no labels, so the student alone gets the epochs that validate best.
        "plain": Run(["data.augment=null", "trainer.epochs=2"], AUTO, ALONE),
    },
}

if __name__ == "__main__":
    arguments = parser("sst2")
    arguments.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    options = arguments.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    shared = [
        f"data.train='{options.data}/train.tsv'",
        f"data.test='{options.data}/dev.tsv'",
        f"trainer.store='{options.folder}/teacher.sqlite'",
    ]
    for name in options.only:
        rows = results(options, name, [f"experiment={name}", *shared], RUNS[name])
        print(f"\n{name}\n", *table(rows), sep="\n", flush=True)
