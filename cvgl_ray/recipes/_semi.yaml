# A share of the true pairs takes the place of the cold start. Extend it last.
stages:
  projection: null
  cyclegan: null
  intra_view: null
  ground_fake: null
  self_train: {trusted_share: 0.1}
