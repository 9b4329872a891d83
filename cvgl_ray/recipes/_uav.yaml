# The LocFusion paper: Game4Loc's retrieval, then Table 2, whose values are the defaults of the three later stages.
# The paper gives no schedule for those.
seed: 42
model:
  backbone: vit_base_patch16_rope_reg1_gap_256.sbb_in1k
  head: average
  query_size: [384, 384]
  reference_size: [384, 384]
stages:
  retrieval:
    kind: retrieval
    epochs: 20
    batches: {size: 64}
    lr: 1.0e-4
    warmup_epochs: 0.1
    clip_value: 100
    augment:
      mirror: 0.5
      query: &view
        quarter_turn: 0.75
        color: {probability: 0.5, brightness: 0.15, contrast: 0.15, saturation: 0.15, hue: 0.15}
        blur: 0.15
        sharpen: 0.15
        erase: 0.3
      reference: *view
  rerank:
    kind: rerank
    epochs: 10
    batches: {size: 16, min_steps: 200}
    warmup_epochs: 0.5
    views: 2
    augment: {quarter_turn: 0.75}
  calibrate:
    kind: calibrate
    epochs: 10
    batches: {min_steps: 200}
    warmup_epochs: 0.5
  fuse:
    kind: fuse
    epochs: 20
    batches: {min_steps: 200}
    warmup_epochs: 0.5
