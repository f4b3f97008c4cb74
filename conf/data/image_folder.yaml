_target_: distill.data.image_folder
train: ???
validation: 0.05
test: null
# The size at which both models see an image. By default, each sees its own.
size: null
labels: true
classes: null
augment: {crop: 0.25, flip: true, mixup: 0.0, cutmix: 0.0}
