# The model and cold start that the laptop-sized recipes for overhead photos share.
model:
  backbone: convnext_atto.d2_in1k
  head: average
  turns: 4
  query_size: [64, 64]
  reference_size: [96, 96]
stages:
  cold_start:
    kind: simulated_views
    epochs: 10
    batches: {size: 48, min_steps: 30}
    lr: 5.0e-4
    frozen: &frozen [stem.*, stages.0.*, '*.conv_dw.*']
    warmup_epochs: 0.5
    source_size: [128, 128]
    augment:
      mirror: 0.5
      query:
        warps: [{zoom: [0.45, 1.0], shift: 0.1, rotate_deg: 180, tilt_deg: 20, reflect: true}]
        color: &color {brightness: 0.3, contrast: 0.4, saturation: 0.5, hue: 0.04, balance: 0.1, gamma: 0.3, shading: 0.2}
        grey: 0.1
        blur: 0.3
        sharpen: 0.2
      reference:
        quarter_turn: 0.75
        color: *color
  self_train:
    kind: pairs
    selector: {name: steam}
    epochs: 10
    batches: {size: 48, min_steps: 20}
    lr: 1.5e-4
    frozen: *frozen
    warmup_epochs: 0.5
    augment:
      mirror: 0.5
      query:
        warps: [{zoom: [0.8, 1.1], shift: 0.05, rotate_deg: 180, reflect: true}]
        color: *color
      reference:
        quarter_turn: 0.75
        color: *color
