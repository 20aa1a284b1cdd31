# The paper's whole schedule, on a smaller network and smaller pictures.
encoder: resnet18.tv_in1k
depth: 3
size: 32
pixel_statistics: data
augment: {flip: 0.5, shift: 0.03}  # pad 1 and crop
strong_augment: {}
target_center: 35
target_scale: 11
precision: auto
optimizer: adam
lr: 1.0e-4
head_lr: 1.0e-4
weight_decay: 1.0e-3
clip_norm: 0
epochs: 30
epoch_passes: 2
lr_drops: [0.3333333333, 0.6666666667]
batch: 32
frozen_stages: 0
small_heads: false
dropout: 0.05
dropout_stages: 2
draws: 5
pseudo_labels: sampled
likelihood: gaussian
unlabeled_weight: 10
ramp: 0
validations: 30
select_by: rmse
calibration_share: 0
inference: sampled
