# What the laptop-sized recipes for overhead photos share: all but the selector.
model:
  backbone: convnext_atto.d2_in1k
  depth: 3
  head: rings
  turns: 4
  query_size: [64, 64]
  reference_size: [96, 96]
stages:
  cold_start:
    kind: simulated_views
    epochs: 5
    batches: {size: 48, min_steps: 30}
    lr: 1.0e-3
    warmup_epochs: 0.5
    temperature: 0.05
    # Half of a CPU's backward pass, for little gain.
    frozen: &frozen [stem.*, stages.0.*, '*.conv_dw.*']
    augment:
      mirror: 0.5
      query:
        warps: [{zoom: [0.45, 1.0], shift: 0.1, rotate_deg: 180, tilt_deg: 20, reflect: true}]
        color: &color {brightness: 0.2, contrast: 0.3, saturation: 0.35, hue: 0.03, balance: 0.07, gamma: 0.2, shading: 0.15}
        grey: 0.1
        blur: 0.3
        sharpen: 0.2
      reference: &reference
        quarter_turn: 0.75
        color: *color
  self_train:
    kind: pairs
    epochs: 12
    batches: {size: 48, min_steps: 25}
    lr: 4.0e-4
    warmup_epochs: 0.5
    temperature: 0.05
    frozen: *frozen
    augment:
      mirror: 0.5
      query:
        warps: [{zoom: [0.8, 1.1], shift: 0.05, rotate_deg: 180, reflect: true}]
        color: *color
      reference: *reference
