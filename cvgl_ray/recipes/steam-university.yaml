description: STEAM on University-1652, without labels (the paper's Table 1)
model:
  backbone: convnext_base.fb_in22k_ft_in1k_384
  head: ssa
  attention_heads: 8
  shared: true
  query_size: [384, 384]
  reference_size: [384, 384]
stages:
  self_train:
    kind: pairs
    selector: {name: steam, neighbors: 50, threshold: 0.05, max_age: 1}
    epochs: 100
    # The first repositories may hold less than a batch, and every epoch costs a pass over all the images.
    batches: {size: 80, min_steps: 10}
    lr: 1.0e-4
    lr_schedule: cosine_by_epoch
    label_smoothing: 0
    augment:
      mirror: 0.5
      query: &crop
        warps: [{zoom: [0.85, 1.0], crop: true}]  # the paper gives no size for its random crop
      reference: *crop
