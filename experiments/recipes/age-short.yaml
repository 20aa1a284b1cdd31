# The paper's method and split, cut down to 200 steps.
encoder: resnet18.tv_in1k
size: 64
frozen_stages: 1
pixel_statistics: data
augment: {flip: 0.5, shift: 0.06}
strong_augment: {}
target_center: 35
target_scale: 11
lr: 5.0e-4
head_lr: 5.0e-4
steps: 200
batch: 32
small_heads: false
dropout: 0.05
dropout_stages: 1
pseudo_labels: fast
likelihood: gaussian
unlabeled_weight: 1
ramp: 0.4
validations: 3
selection_rows: 600
predict_precision: auto
