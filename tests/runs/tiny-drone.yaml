model:
  backbone: test_convnext
  pretrained: false
  query_size: [32, 32]
  reference_size: [32, 32]
  drop_path: 0.2
precision: float32
stages:
  cold_start:
    kind: simulated_views
    epochs: 2
    batches: {size: 8}
    lr: 1.0e-3
    augment: &augment
      mirror: 0.5
      query:
        warps: [{zoom: [0.6, 1.0], rotate_deg: 180, reflect: true}]
        color: {brightness: 0.2}
  self_train:
    kind: pairs
    selector: {name: pplr, threshold: 0, keep_start: 0.9, keep_middle: 0.95, retain_start: 0.9, history_start: 0}
    epochs: 3
    batches: {size: 8, min_steps: 3}
    augment: *augment
