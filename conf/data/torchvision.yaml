_target_: distill.data.torchvision_dataset
name: ???
root: ???
validation: 0.05
download: false
size: null
