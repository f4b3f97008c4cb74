_target_: distill.data.fashion_mnist
# Where the package dataset-fashion-mnist of Debian and Ubuntu puts the four .gz files.
folder: /usr/share/datasets/fashion-mnist
train: 50000
validation: 10000
shift: 2
