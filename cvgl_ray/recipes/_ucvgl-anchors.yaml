# UCVGL trains on the trusted pairs alone before it guesses any.
stages:
  self_train: {anchor_only_epochs: 6}
