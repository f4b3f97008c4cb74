"""The automatic recipe beside the student alone, plain KD and DKD, on Fashion-MNIST.

The data is Debian's `dataset-fashion-mnist`, or the four files of
github.com/zalandoresearch/fashion-mnist in the folder that --data names.
"""

from distill.data.fashion_mnist import FOLDER
from experiments.comparing import USUAL, Run, parser, results, table

PAIRS = "fashion_resnet", "fashion_tenth", "fashion_vit", "fashion_rnn"

if __name__ == "__main__":
    arguments = parser("fashion", FOLDER)
    arguments.add_argument("--only", nargs="+", choices=PAIRS, default=PAIRS)
    options = arguments.parse_args()
    runs = USUAL | {"dkd": Run(["losses=dkd"], "DKD")}
    for pair in options.only:
        shared = [f"experiment={pair}", f"data.folder='{options.data}'"]
        trained = options.folder / PAIRS[0] / "auto-0/teacher.safetensors"
        if pair in PAIRS[1:3] and trained.exists():
            shared.append(f"teacher.weights='{trained}'")
        print(f"\n{pair}\n", *table(results(options, pair, shared, runs)), sep="\n", flush=True)
