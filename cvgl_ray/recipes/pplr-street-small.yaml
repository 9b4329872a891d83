description: PPLR with its whole cold start, laptop-sized, for 360 degree street panoramas with north in the centre
model:
  backbone: convnext_atto.d2_in1k
  depth: 3
  head: safa
  attention_heads: 9
  compass: true
  shared: false
  query_size: [48, 128]
  reference_size: [64, 64]
stages:
  projection:
    kind: projection
    size: 72
    fov_deg: 170
    panorama_size: [128, 512]
  cyclegan:
    kind: cyclegan
    epochs: 2
    batches: {size: 4, min_steps: 100}
    load_size: 72
    crop_size: 64
    channels: 16
    blocks: 3
  intra_view:
    kind: intra_view
    epochs: 1
    batches: {size: 32, min_steps: 20}
    lr: 2.0e-4
    warmup_epochs: 0.5
    frozen: &frozen [stem.*, stages.0.*, '*.conv_dw.*']
    first: &augment
      query:
        color: &color {brightness: 0.3, contrast: 0.3, saturation: 0.4, hue: 0.04, balance: 0.1, gamma: 0.3}
      reference:
        warps: [{zoom: [0.85, 1.1], shift: 0.04, rotate_deg: 5, reflect: true}]
        color: *color
        blur: 0.3
    second: *augment
  ground_fake:
    kind: ground_fake
    epochs: 8
    batches: {size: 48, min_steps: 20}
    lr: 1.0e-3
    warmup_epochs: 1
    frozen: *frozen
    label_smoothing: 0.1
    augment: &joint
      <<: *augment
      mirror: 0.5
      turn_and_roll: 0.75
  self_train:
    kind: pairs
    selector: {name: pplr}
    epochs: 20
    batches: {size: 48, epoch: queries, min_steps: 20}
    lr: 6.0e-4
    warmup_epochs: 0.5
    frozen: *frozen
    augment: *joint
