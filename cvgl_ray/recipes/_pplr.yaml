# Section 5.2 of the paper. docs/methods.md gives the keys that it leaves open, which keep their defaults.
extends: _street
stages:
  ground_fake: {min_weight: 0.8}
  self_train:
    batches: {epoch: queries}
    min_weight: 0.9
    selector:
      name: pplr
      neighbors: 5
      keep_start: 0.3
      retain_start: 0.5
      consistency_threshold: 0.6
      consistency_weight: 0.7
      history_start: 0.375  # epoch 15 of 40
