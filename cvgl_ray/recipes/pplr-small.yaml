description: PPLR after a cold start on simulated views, laptop-sized, for overhead photos, about one to a reference
extends: _overhead-small
stages:
  self_train:
    # The paper's first epochs keep 15% of the matches. Of a few hundred that is too few to train on.
    selector: {name: pplr, threshold: 0.04, keep_start: 0.7, keep_middle: 0.9, retain_start: 0.9}
    batches: {epoch: queries}
