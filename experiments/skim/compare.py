"""Losses on every step of a data-dependent loop, beside the same recipe on the logits alone.

The data is as for experiments/fashion.
"""

from distill.data.fashion_mnist import FOLDER
from experiments.comparing import USUAL, Run, parser, results, table

if __name__ == "__main__":
    options = parser("skim", FOLDER).parse_args()
    shared = ["experiment=fashion_skim", f"data.folder='{options.data}'"]
    logits = Run(["stages.all.losses=[task,logits,output]"], "`losses=auto`, its logits alone")
    print(*table(results(options, "skim", shared, USUAL | {"logits": logits})), sep="\n")
