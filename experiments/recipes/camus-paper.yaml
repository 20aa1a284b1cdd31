# lvef-paper.yaml, as far as two-frame clips allow. Each departure is marked.
encoder: resnet18.tv_in1k  # departs: ImageNet weights on each frame, and a temporal head
size: 112
frames: 2  # departs: end diastole and end systole are all that a clip holds
frame_step: 1
echonet_clips: true
clips: 1
pixel_statistics: data
augment: {shift: 0.107}  # pad 12 and crop
strong_augment: {}
target_center: null  # departs: the output starts at these labels' mean, not at EchoNet's 55.6
target_scale: 1
precision: float32
optimizer: adam  # departs, as in the age recipe: with SGD the new temporal head fits nothing
lr: 1.0e-4
head_lr: 1.0e-4
weight_decay: 1.0e-4
clip_norm: 0
epochs: 25
epoch_passes: 2  # departs: 1,000 steps with 200 labels; the paper's fewest labels get 1,150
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
