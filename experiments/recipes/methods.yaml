# What each method changes in a recipe. Only UCVME and its ablations use dropout.
age-paper: &paper
  supervised: {dropout: 0}
  rndb:  # Berg et al.'s own recipe
    {dropout: 0, epoch_passes: 1, lr: 5.0e-4, head_lr: 5.0e-4, size: 224,
     augment: {flip: 0.5, shift: 0.09, zoom: 0.35}}
  mean_teacher: {dropout: 0, unlabeled_weight: 1, ramp: 0.4, momentum: 0.99}
  temporal_ensembling: {dropout: 0, unlabeled_weight: 1, ramp: 0.4}
  pseudo_label: {dropout: 0, unlabeled_weight: 1, ramp: 0.4, momentum: 0.99}
  coreg: {dropout: 0}
  tnnr: {dropout: 0, unlabeled_weight: 0.1, linear_pair_head: true}
  ssdpkl: {dropout: 0, unlabeled_weight: 1}
  rankup: {dropout: 0, unlabeled_weight: 1, strong_augment: &strong {rotate: 0.08, color: 0.4, erase: 0.3}}
lvef-paper: &echonet
  supervised:  # EchoNet's own recipe
    {dropout: 0, epochs: 45, validations: 45, batch: 20, lr_drops: [0.3333333333, 0.6666666667]}
  rndb: {dropout: 0}
  mean_teacher: {dropout: 0, unlabeled_weight: 1, ramp: 0.4, momentum: 0.99}
  temporal_ensembling: {dropout: 0, unlabeled_weight: 1, ramp: 0.4}
  pseudo_label: {dropout: 0, unlabeled_weight: 1, ramp: 0.4, momentum: 0.99}
  coreg: {dropout: 0}
  tnnr: {dropout: 0, unlabeled_weight: 0.001, linear_pair_head: true}
  ssdpkl: {dropout: 0, unlabeled_weight: 1}
  rankup: {dropout: 0, unlabeled_weight: 1, strong_augment: *strong}
camus-paper: *echonet
camus-cpu: *echonet
age-cpu:
  <<: *paper
  rndb:
    {dropout: 0, epoch_passes: 1, lr: 5.0e-4, head_lr: 5.0e-4,
     augment: {flip: 0.5, shift: 0.09, zoom: 0.35}}
age-short: &short
  supervised: {dropout: 0}
  rndb: {dropout: 0}
  mean_teacher: {dropout: 0, unlabeled_weight: 1}
  # With 32 a step, no unlabelled face would come twice, and there would be nothing to ensemble.
  temporal_ensembling: {dropout: 0, unlabeled_weight: 0.3, unlabeled_batch: 96}
  pseudo_label: {dropout: 0, unlabeled_weight: 0.3}
  coreg: {dropout: 0, unlabeled_weight: 1}
  tnnr: {dropout: 0, unlabeled_weight: 0.3}
  ssdpkl: {dropout: 0, unlabeled_weight: 3}
  rankup: {dropout: 0, unlabeled_weight: 1, ramp: 0, strong_augment: *strong}
lvef-cpu:
  <<: *short
  temporal_ensembling: {dropout: 0, unlabeled_weight: 0.3}
