# The paper's recipe for ejection fraction. Where it is silent, EchoNet's own is followed.
encoder: r2plus1d_18
size: 112
frames: 32
frame_step: 2
echonet_clips: true
clips: 1  # the grid also scores the test split on all clips
pixel_statistics: data
augment: {shift: 0.107}  # pad 12 and crop
strong_augment: {}
target_center: 55.6  # raw EF, with the output starting at 55.6
target_scale: 1
precision: float32
optimizer: sgd
lr: 1.0e-4
head_lr: 1.0e-4
weight_decay: 1.0e-4
clip_norm: 0
epochs: 25
lr_drops: [0.6]
batch: 10
frozen_stages: 0
small_heads: false
dropout: 0.05
dropout_stages: 3
draws: 5
pseudo_labels: sampled
likelihood: damped
unlabeled_weight: 10
ramp: 0
validations: 25
select_by: rmse
calibration_share: 0
inference: sampled
