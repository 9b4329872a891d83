description: STEAM after a cold start on simulated views, laptop-sized, for overhead photos, several to a reference
extends: _overhead-small
stages:
  self_train:
    selector: {name: steam, threshold: 0.04}
