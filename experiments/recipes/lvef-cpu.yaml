# The light video encoder, for minutes on two cores.
encoder: resnet18.tv_in1k
size: 48
frames: 12
frame_step: 4
clips: 1  # the grid also scores the test split on more
depth: 2
frozen_stages: 1
pixel_statistics: data
augment: {shift: 0.08}
strong_augment: {}
lr: 1.0e-3
head_lr: 3.0e-3
steps: 300
batch: 8
small_heads: false
dropout: 0.05
dropout_stages: 1
pseudo_labels: fast
likelihood: gaussian
unlabeled_weight: 1
ramp: 0.4
validations: 3
selection_rows: 64
predict_precision: auto
