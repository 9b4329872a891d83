# What UCVGL's released code does: equal weights, mutual top-1 pairs, and a zero logit for unlabelled panoramas.
extends: _street
stages:
  ground_fake: {min_weight: 1}
  self_train:
    batches: {epoch: ucvgl}
    selector: {name: mutual, zero_logit: true, unlabelled_from: 0.4}
